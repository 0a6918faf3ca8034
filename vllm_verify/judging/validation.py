# SPDX-License-Identifier: Apache-2.0
"""One validation of an answer with no artifact, and what it has found so far."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm_verify.choices import OffLoop
from vllm_verify.differences import Difference
from vllm_verify.judging.constraints import Constraints
from vllm_verify.judging.prompts import bare_differences
from vllm_verify.policies.policy import Policy
from vllm_verify.references import Rendering
from vllm_verify.references.suspect_models import SuspectModel
from vllm_verify.result import Finding, ValidationResponse
from vllm_verify.verdicts import CheckFailed, Effect, Fault, Reason
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.request import Job

ASK_FOR_TOKENS = "Ask for `return_token_ids`, on a route that has it."


@dataclass
class Validation:
    job: Job
    answer: BareAnswer
    constraints: Constraints
    rendering: Rendering
    policy: Policy
    result: ValidationResponse
    suspects: Sequence[SuspectModel] = ()
    off_loop: OffLoop = asyncio.to_thread

    def __post_init__(self) -> None:
        model = self.job.model or self.job.request.model
        self.suspects = [each for each in self.suspects if each.applies_to(model)]
        self.differences = bare_differences(self.job, self.answer, self.rendering)
        self.failures: list[CheckFailed] = []

    def start_recording(self) -> dict[str, Any]:
        self.result.recording = {
            "policy": self.policy.model_dump(mode="json"),
            "suspects": [each.name for each in self.suspects],
            "calls": [],
        }
        return self.result.recording

    def note(self, *findings: Finding | None) -> None:
        """One of each kind."""
        noted = {each.kind for each in self.result.findings}
        self.result.findings += [f for f in findings if f and f.kind not in noted]

    def unchecked(self, *names: str, when: bool = True) -> None:
        if when:
            self.result.unchecked = sorted({*self.result.unchecked, *names})

    def fail(self, reason: Reason, detail: str, fault: Fault | None = None) -> None:
        self.failures.append(CheckFailed(reason, detail, fault))

    def excuse(self, reason: Reason, detail: str) -> None:
        self.differences.append(Difference(reason, detail, Effect.TOKENS, False))

    def hides(self, detail: str) -> None:
        advice = f"{detail} {ASK_FOR_TOKENS}"
        self.differences.append(
            Difference(Reason.PARTIAL_EVIDENCE, advice, Effect.TOKENS)
        )
