# SPDX-License-Identifier: Apache-2.0
"""The probe's own questions, judge and stopping rule, before replayed servers."""

import copy
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from benchmarks.probe.recordings import TOKENS
from tests.support.cheats.noise import error_sizes, unit_errors
from tests.support.servers import Json
from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.config.settings import PROBE_BUDGET
from vllm_audit.probing.questions import AT_ONCE, ChatQuestions, take
from vllm_audit.probing.stopping import is_known
from vllm_audit.standing.summary import Summary
from vllm_verify.evidence.lines import hold_to_lines
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.references.chat.live import ChatReference
from vllm_verify.references.served.connection import Connection
from vllm_verify.references.served.listing import ModelNames
from vllm_verify.scores.gaps import log_sum
from vllm_verify.verdicts import Draw
from vllm_verify.wire.routes import Route

Chat = Callable[[Json], Json]
_UNRECORDED_NATS = 0.25 * np.arange(1, 9)


class Outcome(NamedTuple):
    state: str
    tokens: int


@dataclass
class _Client:
    chat: Chat
    address = "replayed"

    async def send(self, path: str, data: bytes | None, *_: Any, **__: Any) -> bytes:
        reply = self.chat(json.loads(data)) if data else {"data": [{"id": "sold"}]}
        return json.dumps(reply).encode()


async def probe(
    trusted: Chat, provider: Chat, logprobs: bool, precision: int = 16
) -> Outcome:
    client: Any = _Client(trusted)
    reference = ChatReference(Connection(client), ModelNames())
    judge, source = Judge(reference, PRODUCTION), aiter(ChatQuestions(reference))
    summary, seen, spent = Summary("acme"), set[bytes](), 0

    def is_new(key: bytes) -> bool:
        was_seen = key in seen
        seen.add(key)
        return not was_seen

    while requests := await take(source, AT_ONCE, PROBE_BUDGET - spent):
        before = copy.deepcopy(summary)
        for request in requests:
            response = provider(request | {"logprobs": logprobs})
            spent += response["usage"]["completion_tokens"]
            answer = AuditedAnswer("acme", Route.CHAT, request, response, Draw.ANY)
            hold_to_lines(result := await judge.validate(answer.body()), precision)
            summary.standing.add(answer, result, is_new)
        if is_known([], [before], [summary], spent):
            break
    return Outcome(summary.standing.state, spent)


def replay(questions: list[Json], answers: list[Json]) -> Chat:
    """A greedy answer with a lower limit is the start of the recorded one."""
    recorded = {str(q["messages"]): a for q, a in zip(questions, answers, strict=True)}

    def chat(request: Json) -> Json:
        own = recorded[str(request["messages"])]
        positions = own["choices"][0]["logprobs"]["content"]
        return _reply(request, positions, own["usage"]["prompt_tokens"])

    return chat


def with_noise(chat: Chat, nats: float, seed: int, repeats: bool = False) -> Chat:
    """Two such servers differ by `nats`. One that `repeats` has the same errors each
    time that it is asked."""
    calls = count()

    def noisy(request: Json) -> Json:
        own = chat(request | {"logprobs": True, "max_tokens": TOKENS})
        positions = own["choices"][0]["logprobs"]["content"]
        prompt = zlib.crc32(str(request["messages"]).encode())
        rng = np.random.default_rng((seed, prompt, 0 if repeats else next(calls)))
        sizes = error_sizes(len(positions), nats, rng)
        moved = map(partial(_moved, rng), positions[: request["max_tokens"]], sizes)
        return _reply(request, [*moved], own["usage"]["prompt_tokens"])

    return noisy


def _moved(rng: np.random.Generator, position: Json, size: float) -> Json:
    """Tokens that were not recorded can come into the list too."""
    texts = [entry["token"] for entry in position["top_logprobs"]]
    logprobs = [entry["logprob"] for entry in position["top_logprobs"]]
    texts += [f" other{n}x" for n in range(len(_UNRECORDED_NATS))]
    logits = np.r_[logprobs, logprobs[-1] - _UNRECORDED_NATS]
    logits += size * unit_errors(logits.shape, rng)
    logits -= log_sum(logits)
    top = [
        {"token": texts[n], "logprob": float(logits[n])}
        for n in np.argsort(-logits)[: len(logprobs)]
    ]
    return top[0] | {"top_logprobs": top}


def _reply(request: Json, positions: list[Json], prompt_tokens: int) -> Json:
    positions = positions[: request["max_tokens"]]
    text = "".join(own["token"] for own in positions).partition("<|im_end|>")[0]
    choice: Json = {"message": {"content": text}, "finish_reason": "length"}
    choice["logprobs"] = {"content": positions} if request.get("logprobs") else None
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(positions)}
    return {"choices": [choice], "usage": usage}
