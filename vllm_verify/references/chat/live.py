# SPDX-License-Identifier: Apache-2.0
"""Any server that gives `top_logprobs` on its chat route, as a reference."""

import asyncio
import json
import time
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np

from vllm_verify.references import Reference
from vllm_verify.references.chat import GreedyRendering, is_greedy_chat, soundness
from vllm_verify.references.chat.greedy_answer import MAX_TOKENS, GreedyAnswer
from vllm_verify.references.chat.requests import question_of
from vllm_verify.references.own_prompts import make_question
from vllm_verify.references.served import EXAMINED_EVERY_SECONDS
from vllm_verify.references.served.backoff import RecentFailures
from vllm_verify.references.served.connection import (
    Connection,
    NotServed,
    ReferenceFailed,
    decode,
)
from vllm_verify.references.served.listing import ModelNames, ServedModel
from vllm_verify.verdicts import CheckFailed, Reason
from vllm_verify.wire.canonical import hash_value
from vllm_verify.wire.logprobs import MAX_TOP_LOGPROBS
from vllm_verify.wire.request import Job
from vllm_verify.wire.routes import Route
from vllm_verify.wire.shapes import Json

_TRIAL_PROMPTS, _TRIAL_TOKENS = 6, 24
# A noisy reference soon leaves its own answer, so it takes more prompts to get these.
_ENOUGH_ERRORS, _MOST_TRIALS = 80, 6
# Past both of these, it is not the model that it was at the start.
_CHANGED_NATS, _CHANGED_FACTOR = 0.5, 2.5
_MOST_KEPT, _MOST_BYTES, _CHARACTERS_A_TOKEN = 512, 2**22, 4


@dataclass
class _Examined:
    noise_nats: float
    questions: list[Json]
    answers: list[GreedyAnswer]


class ChatReference(Reference):
    def __init__(self, connection: Connection, names: ModelNames) -> None:
        self._connection, self._names = connection, names
        self._model: ServedModel | None = None
        self._examined: _Examined | None = None
        self._examining, self._due = asyncio.Lock(), 0.0
        self._failures = RecentFailures(3600, (NotServed,))
        self._kept: dict[str, tuple[int, GreedyAnswer]] = {}
        self._asking = WeakValueDictionary[str, asyncio.Lock]()

    @property
    def model(self) -> str | None:
        """The name that requests have, once that is known."""
        return self._names.in_requests(self._model)

    async def ready(self) -> float:
        """Its own noise, in nats. Its CheckFailed says what the reference lacks."""
        async with self._examining:
            if self._examined is None:
                self._model = await self._names.find(self._connection)
                self._examined = await self._examine()
            elif time.monotonic() >= self._due:
                with self._failures.trying():
                    await self._check_unchanged(self._examined)
            else:
                return self._examined.noise_nats
            self._due = time.monotonic() + EXAMINED_EVERY_SECONDS
            return self._examined.noise_nats

    async def render(self, job: Job, request: Json) -> GreedyRendering:
        noise_nats = await self.ready()
        self._names.check(job, self._model)
        if not is_greedy_chat(job):
            return GreedyRendering(None, noise_nats)
        limit = min(job.request.max_tokens or MAX_TOKENS, MAX_TOKENS)
        answer = await self.answer_to(question_of(request, job.route), limit)
        return GreedyRendering(answer, noise_nats)

    async def answer_to(self, question: Json, limit: int) -> GreedyAnswer:
        """It is asked once, however many providers get the question."""
        key = hash_value(question)
        async with self._asking.setdefault(key, asyncio.Lock()):
            if key not in self._kept or self._kept[key][0] < limit:
                await self._connection.budget.admit(_cost_of(question, limit), limit)
                with self._failures.trying(key):
                    self._kept[key] = limit, await self._ask_for_one(question, limit)
            answer = self._kept[key][1]
            if len(self._kept) > _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
            return answer

    async def _ask_for_one(self, question: Json, limit: int) -> GreedyAnswer:
        """It has answered others, so to wait would not help with this one."""
        try:
            return await self._ask(question, limit)
        except NotServed:
            raise
        except ReferenceFailed as problem:
            if problem.is_of_the_request:
                raise CheckFailed(Reason.LIMIT_EXCEEDED, problem.detail) from None
            self._due = 0  # It may be down.
            raise

    async def _ask(
        self, question: Json, limit: int, temperature: float = 0
    ) -> GreedyAnswer:
        assert self._model
        body = question | {"model": self._model.name, "max_tokens": limit}
        body |= {"temperature": temperature, "top_p": 1}
        body |= {"logprobs": True, "top_logprobs": MAX_TOP_LOGPROBS}
        tokens = _cost_of(question, limit)
        content = await self._connection.buy(Route.CHAT, body, tokens, _MOST_BYTES)
        return GreedyAnswer.of_reply(decode(content, dict, Route.CHAT))

    async def _ask_each(
        self, questions: Iterable[Json], limit: int = _TRIAL_TOKENS, cool: float = 0
    ) -> list[GreedyAnswer]:
        return await asyncio.gather(*(self._ask(q, limit, cool) for q in questions))

    async def _examine(self) -> _Examined:
        questions = [make_question() for _ in range(_TRIAL_PROMPTS)]
        answers = await self._ask_each(questions)
        soundness.check_lists(answers)
        soundness.check_raw(
            answers, await self._ask_each(questions, 1, soundness.COOLER)
        )
        errors = await self._errors_when_asked_again(questions, answers)
        for _ in range(_MOST_TRIALS - 1):
            if sum(map(len, errors)) < _ENOUGH_ERRORS:
                more = [make_question() for _ in range(_TRIAL_PROMPTS)]
                errors += await self._errors_when_asked_again(
                    more, await self._ask_each(more)
                )
        return _Examined(soundness.noise_of(errors), questions, answers)

    async def _errors_when_asked_again(
        self, questions: list[Json], answers: list[GreedyAnswer]
    ) -> list[np.ndarray]:
        # One at a time, since a server's noise may show only in another batch.
        again = [await self._ask(question, _TRIAL_TOKENS) for question in questions]
        return list(map(soundness.errors_between, answers, again))

    async def _check_unchanged(self, first: _Examined) -> None:
        errors = await self._errors_when_asked_again(first.questions, first.answers)
        nats = soundness.noise_of(errors)
        if nats > max(_CHANGED_NATS, _CHANGED_FACTOR * first.noise_nats):
            self._kept.clear()
            raise ReferenceFailed(
                f"has changed its model since the start: by {nats:.2f} nats."
            )


def _cost_of(question: Json, limit: int) -> int:
    return limit + len(json.dumps(question)) // _CHARACTERS_A_TOKEN
