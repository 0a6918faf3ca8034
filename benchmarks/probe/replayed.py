# SPDX-License-Identifier: Apache-2.0
"""The probe's own questions, judge and stopping rule, before replayed servers."""

import copy
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from benchmarks.precisions.simulated import Runs
from tests.support.servers import Json
from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.config.settings import PROBE_BUDGET
from vllm_audit.probing.agreement import Agreement
from vllm_audit.probing.questions import (
    AT_ONCE,
    TOKENS_BESIDE_PEERS,
    ChatQuestions,
    greedy,
    take,
)
from vllm_audit.probing.stopping import is_known
from vllm_audit.standing.summary import Summary
from vllm_verify.evidence.lines import hold_to_lines
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.references.chat.live import ChatReference
from vllm_verify.references.served.connection import Connection
from vllm_verify.references.served.listing import ModelNames
from vllm_verify.verdicts import Draw
from vllm_verify.wire.bare import read_bare_answer
from vllm_verify.wire.routes import Route

Chat = Callable[[Json], Json]


class Outcome(NamedTuple):
    state: str
    tokens: int


@dataclass
class _Client:
    chat: Chat
    address = "replayed"

    async def send(self, path: str, data: bytes | None, most_bytes: int) -> bytes:
        reply = self.chat(json.loads(data)) if data else {"data": [{"id": "sold"}]}
        return json.dumps(reply).encode()


async def probe(trusted: Chat, provider: Chat, logprobs: bool) -> Outcome:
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
            hold_to_lines(result := await judge.validate(answer.body()))
            summary.standing.add(answer, result, is_new)
        if is_known([], [before], [summary], spent):
            break
    return Outcome(summary.standing.state, spent)


def compare(chats: dict[str, Chat], questions: Iterator[Json]) -> dict[str, Outcome]:
    """With no reference."""
    agreement, spent = Agreement([*chats]), Counter[str]()

    def is_open(name: str) -> bool:
        has_room = spent[name] + AT_ONCE * TOKENS_BESIDE_PEERS <= PROBE_BUDGET
        return has_room and not agreement.is_known(name)

    while len(names := [*filter(is_open, chats)]) > 1:
        for question in islice(questions, AT_ONCE):
            request = greedy(question, TOKENS_BESIDE_PEERS)
            agreement.add({n: read_bare_answer(chats[n](request)) for n in names})
            spent.update(dict.fromkeys(names, TOKENS_BESIDE_PEERS))
    return {n: Outcome(agreement.as_json(n)["state"], spent[n]) for n in chats}


def replay(questions: list[Json], answers: list[Json]) -> Chat:
    """A greedy answer with a lower limit is the start of the recorded one."""
    recorded = {str(q["messages"]): a for q, a in zip(questions, answers, strict=True)}

    def chat(request: Json) -> Json:
        own = recorded[str(request["messages"])]
        positions = own["choices"][0]["logprobs"]["content"]
        return _reply(request, positions, own["usage"]["prompt_tokens"])

    return chat


@dataclass
class NoisyServers:
    """Each prompt gets a passage of the recorded mixture of experts. The reference
    gives one run of it when it is first asked, and another from then on."""

    runs: Runs
    rng: np.random.Generator
    _passages: dict[str, tuple[np.ndarray, tuple]] = field(default_factory=dict)

    def reference(self, request: Json) -> Json:
        return self._chat(request, int(str(request["messages"]) in self._passages))

    def provider(self, request: Json) -> Json:
        return self._chat(request, 2)

    def _chat(self, request: Json, role: int) -> Json:
        if (prompt := str(request["messages"])) not in self._passages:
            rows, roles = self.runs.any_answer(self.rng)
            start = self.rng.integers(max(len(rows) - 12, 1))
            self._passages[prompt] = rows[start:], roles
        rows, roles = self._passages[prompt]
        positions = []
        for row in rows[: request["max_tokens"]]:
            ids, logprobs = self.runs.ids[row], self.runs.honest[roles[role], row]
            top = [
                {"token": f" t{ids[column]}x", "logprob": float(logprobs[column])}
                for column in np.argsort(-logprobs)[:5]
            ]
            positions.append(top[0] | {"top_logprobs": top})
        return _reply(request, positions, 30)


def _reply(request: Json, positions: list[Json], prompt_tokens: int) -> Json:
    positions = positions[: request["max_tokens"]]
    text = "".join(own["token"] for own in positions).removesuffix("<|im_end|>")
    choice: Json = {"message": {"content": text}, "finish_reason": "length"}
    choice["logprobs"] = {"content": positions} if request.get("logprobs") else None
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(positions)}
    return {"choices": [choice], "usage": usage}
