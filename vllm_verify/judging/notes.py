# SPDX-License-Identifier: Apache-2.0
"""What one validation has found so far."""

from dataclasses import dataclass, field

from vllm_verify.differences import Difference
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import CheckFailed, Effect, Fault, Reason

ASK_FOR_TOKENS = "Ask for `return_token_ids`, on a route that has it."


@dataclass
class Notes:
    result: ValidationResponse
    differences: list[Difference]
    failures: list[CheckFailed] = field(default_factory=list)

    def unchecked(self, is_so: bool, *names: str) -> None:
        if is_so:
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
