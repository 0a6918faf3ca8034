# SPDX-License-Identifier: Apache-2.0
"""All that is known of one provider, and what to call it."""

from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel, Field

from vllm_audit.sample import Sample
from vllm_verify.evidence.ledger import Ledger, State
from vllm_verify.result import ValidationResponse

StateName = Literal["ok", "suspect", "fraud", "unverifiable"]
# An honest provider ever gets this far with a chance of at most 1 in 100.
SUSPECT_LOG10_EVIDENCE = 2


class Standing(BaseModel):
    ledger: Ledger = Field(default_factory=Ledger)
    verdicts: dict[str, int] = {"honest": 0, "fraud": 0, "inconclusive": 0}
    reasons: dict[str, int] = {}
    tokens: int = 0
    last_verdict: str | None = None

    def add(
        self,
        sample: Sample,
        result: ValidationResponse,
        is_new: Callable[[bytes], bool],
    ) -> None:
        """`is_new` says whether this provider has had a key before, and keeps it."""
        for index, choice in enumerate(result.choices or [result]):
            key = sample.randomness(index)
            self.ledger.add(choice, lambda alarm: is_new(key + alarm.encode()))  # noqa: B023
            if choice.distance and choice.distance.positions:
                self.tokens += len(choice.distance.positions.text)
        self.verdicts[result.verdict] += 1
        self.last_verdict = result.verdict
        if result.reason:
            self.reasons[result.reason] = self.reasons.get(result.reason, 0) + 1

    @property
    def checked(self) -> int:
        return sum(self.verdicts.values())

    @property
    def state(self) -> StateName:
        if self.ledger.state is State.FRAUD:
            return "fraud"
        if self.ledger.state is State.UNVERIFIABLE:
            return "unverifiable"
        is_high = self.ledger.distance.log10_total >= SUSPECT_LOG10_EVIDENCE
        return "suspect" if is_high or self.last_verdict == "fraud" else "ok"
