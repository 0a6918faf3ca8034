# SPDX-License-Identifier: Apache-2.0
"""A provider's standing under the default options, with no gateway or database."""

import asyncio
from dataclasses import dataclass, field

from tests.support.toy_models import ToyReference, toy_request
from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.standing.provider import Standing
from vllm_verify.evidence.lines import hold_to_lines
from vllm_verify.judging.self_checking import SelfCheckingJudge
from vllm_verify.policies.built_in import PRODUCTION


def default_judge(nats=0.0):
    """Its reference differs by `nats` from itself, and from any other machine."""
    return SelfCheckingJudge(ToyReference(noise=(nats / 2, 0)), PRODUCTION)


@dataclass
class Watched:
    judge: SelfCheckingJudge = field(default_factory=default_judge)
    precision: int = 16
    given_at: float | None = None
    first: int = 0
    """The number of its first prompt."""
    standing: Standing = field(default_factory=Standing)
    seen: set = field(default_factory=set)
    states: list = field(default_factory=list)
    results: list = field(default_factory=list)

    def send(self, engine, count, edit=lambda response: None, **fields):
        for _ in range(count):
            request = toy_request(self.first + len(self.states)) | fields
            edit(response := engine.answer(request))
            self.add(request, response)
        return self

    def add(self, request, response):
        answer = AuditedAnswer(
            "acme", "chat/completions", request, response, "vllm", time=self.given_at
        )
        body = answer.body() | {"per_position": True}
        hold_to_lines(result := asyncio.run(self.judge.validate(body)), self.precision)
        self.standing.add(answer, result, self._is_new)
        self.standing = Standing.model_validate_json(self.standing.model_dump_json())
        self.states.append(self.standing.state)
        self.results.append(result)

    def _is_new(self, key):
        is_new = key not in self.seen
        self.seen.add(key)
        return is_new

    @property
    def findings(self):
        return {finding.kind: finding for finding in self.standing.findings}

    @property
    def error(self):
        return self.standing.ledger.leading_model.error
