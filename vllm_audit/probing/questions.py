# SPDX-License-Identifier: Apache-2.0
"""What a probe asks, for each kind of reference. Each gives chat requests, less their
model, and is the same for all providers."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from itertools import count

from vllm_verify.references.chat.baseline import Question, ask_for_baseline
from vllm_verify.references.chat.live import ChatReference
from vllm_verify.references.chat.selection import Pair, best_first, worth_of
from vllm_verify.references.own_prompts import make_question
from vllm_verify.wire.shapes import Json

# A provider gets this many before the probe looks at what it knows.
AT_ONCE = 4
# A chat reference answers this many prompts at a time, and the better half is used.
_CANDIDATES, _CANDIDATE_TOKENS = 24, 12
_SCORED_TOKENS, TOKENS_BESIDE_PEERS = 48, 12
# Greedy tokens tell most, and sampled ones show how it samples.
_TEMPERATURES = 0, 0, 0, 0.7


def greedy(question: Json, max_tokens: int) -> Json:
    return question | {"temperature": 0, "max_tokens": max_tokens}


async def take(requests: AsyncIterator[Json], most: int, room: int) -> list[Json]:
    """The next few. The last may be cut, so that all fit in `room` tokens."""
    taken: list[Json] = []
    while len(taken) < most and room > 0 and (own := await anext(requests, None)):
        taken.append(own | {"max_tokens": min(own["max_tokens"], room)})
        room -= own["max_tokens"]
    return taken


async def for_scoring() -> AsyncIterator[Json]:
    for number in count():
        temperature = _TEMPERATURES[number % len(_TEMPERATURES)]
        own = {"temperature": temperature, "top_p": 1.0}
        yield greedy(make_question(), _SCORED_TOKENS) | own


async def of_baseline(
    questions: Iterable[Question], noise_nats: float
) -> AsyncIterator[Json]:
    for question in questions:
        yield greedy(question.request, worth_of(question, noise_nats).max_tokens)


class ChatQuestions:
    """The reference answers first, so that providers get only what tells."""

    def __init__(self, reference: ChatReference) -> None:
        self._reference, self._adding = reference, asyncio.Lock()
        self._chosen: list[Json] = []
        self._used: set[Pair] = set()

    async def __aiter__(self) -> AsyncIterator[Json]:
        noise_nats = await self._reference.ready()
        for index in count():
            async with self._adding:
                if index == len(self._chosen):
                    await self._add(noise_nats)
            yield self._chosen[index]

    async def _add(self, noise_nats: float) -> None:
        prompts = [(make_question(), _CANDIDATE_TOKENS) for _ in range(_CANDIDATES)]
        fresh, failure = await ask_for_baseline(self._reference, prompts)
        if failure and len(fresh) < _CANDIDATES // 2:
            raise failure
        for question in best_first(fresh, noise_nats, self._used)[: _CANDIDATES // 2]:
            worth = worth_of(question, noise_nats)
            self._chosen.append(greedy(question.request, worth.max_tokens))
            self._used |= worth.pairs
