# SPDX-License-Identifier: Apache-2.0
"""All that is known of one provider, and what to call it."""

from typing import Literal

from pydantic import BaseModel, Field

from vllm_verify.evidence.ledger import Ledger, State

StateName = Literal["ok", "suspect", "fraud", "unverifiable"]
# An honest provider ever gets this far with a chance of at most 1 in 100.
SUSPECT_LOG10_EVIDENCE = 2


class Standing(BaseModel):
    ledger: Ledger = Field(default_factory=Ledger)
    verdicts: dict[str, int] = {"honest": 0, "fraud": 0, "inconclusive": 0}
    reasons: dict[str, int] = {}
    tokens: int = 0
    last_verdict: str | None = None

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
