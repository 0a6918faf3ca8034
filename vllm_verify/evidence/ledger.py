# SPDX-License-Identifier: Apache-2.0
"""One executor's standing over all its answers: is it cheating, and can it be checked?

Each question has its own Alarm, and each Alarm is ever raised in error with
probability at most `false_fraud_bound`, however many answers come. That needs:

- for `distance`, that every answer's evidence is an e-value given the earlier answers;
- for `unverifiable`, that every answer is unverifiable with probability at most
  `allowed_unverifiable`, given the earlier answers;
- for both, that answers are chosen and ordered without a look at their results.

Each suspect of a lineup takes its stake from `distance`, so they share that one bound.
"""

import math
from collections.abc import Callable
from enum import StrEnum
from functools import cache
from typing import Any, Literal

from pydantic import BaseModel, Field

from vllm_verify.evidence.alarm import Alarm
from vllm_verify.evidence.lineup import Likeness
from vllm_verify.evidence.pool import counted_report, fraud_threshold, pooled_evidence
from vllm_verify.result import ValidationResponse

AlarmName = Literal["distance", "unverifiable"]
MAX_SUSPECTS = 64


class State(StrEnum):
    """The gravest first."""

    FRAUD = "fraud"
    UNVERIFIABLE = "unverifiable"
    NOT_FLAGGED = "not_flagged"


class Ledger(BaseModel):
    """Its size is bounded. It is stored as any pydantic model is."""

    false_fraud_bound: float = Field(default=1e-6, gt=0, lt=1)
    allowed_unverifiable: float = Field(default=0.05, gt=0, lt=1)
    distance: Alarm = Field(default_factory=Alarm)
    unverifiable: Alarm = Field(default_factory=Alarm)
    reasons: dict[str, int] = Field(default_factory=dict)
    """How many answers were unverifiable, for each reason."""
    contradictions: int = 0
    """Frauds that chance cannot explain, such as a failed replay."""
    lineup: dict[str, Likeness] = Field(default_factory=dict)

    def add(
        self,
        result: ValidationResponse,
        is_new: Callable[[AlarmName], bool] = lambda _: True,
        is_first: Callable[[str], bool] = lambda _: True,
    ) -> None:
        """Answers with one base seed share their random numbers, so must count once.

        `is_new` says whether this is the first with its seed to reach that alarm. A
        retry may bring the evidence that a broken first try did not. `is_first` says
        the same of a report's `opening`, and of each `context` in a lineup.
        """
        if result.choices:
            for_all = cache(is_new)
            for choice in result.choices:
                self.add(choice, for_all, is_first)
            return
        # Stage 2's verdict has a bound for one answer, not for a lifetime of them.
        if result.verdict == "fraud":
            self.contradictions += result.reason != "distance_exceeded"
        if result.distance:
            self._add_lineup(result, is_first)
        if (report := counted_report(result)) and is_new("distance"):
            evidence = pooled_evidence(report)
            # It may come from a cache. To drop it would leave only the rare answers.
            is_repeat = report.opening and not is_first(report.opening)
            self.add_evidence(min(evidence, 0) if is_repeat else evidence)
        if is_new("unverifiable"):
            self._add_verdict(result)

    def add_evidence(self, log10_evidence: float) -> None:
        """The part of `add` that needs only Stage 2's number."""
        self.distance.add(log10_evidence, self.threshold)

    def _add_lineup(
        self, result: ValidationResponse, is_first: Callable[[str], bool]
    ) -> None:
        entries = {entry.name: entry for entry in result.lineup}
        new = [name for name in entries if name not in self.lineup]
        if new := new[: MAX_SUSPECTS - len(self.lineup)]:
            given = self.distance.give_away(
                len(new) / (1 + len(self.lineup) + len(new))
            )
            self.lineup |= {name: Likeness(stake=given / len(new)) for name in new}
        for name, likeness in self.lineup.items():
            if entry := entries.get(name):
                likeness.add(entry, is_first, self.threshold)

    def _add_verdict(self, result: ValidationResponse) -> None:
        # The validator's own faults count as verifiable. If they were left out, only
        # the bad answers would remain while it is in trouble.
        log10_e_value = -math.inf
        if (
            result.verdict == "inconclusive"
            and result.reason is not None
            and result.fault in ("executor", "unknown")
        ):
            self.reasons[result.reason] = self.reasons.get(result.reason, 0) + 1
            log10_e_value = -math.log10(self.allowed_unverifiable)
        self.unverifiable.add(log10_e_value, self.threshold)

    @property
    def threshold(self) -> float:
        return fraud_threshold(self.false_fraud_bound)

    @property
    def num_unverifiable(self) -> int:
        return sum(self.reasons.values())

    @property
    def evidence_convicts(self) -> bool:
        return self.distance.raised_at is not None or self.lineup_convicts

    @property
    def lineup_convicts(self) -> bool:
        return any(likeness.convicts for likeness in self.lineup.values())

    def lineup_as_json(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "log10_evidence": likeness.log10_total}
            | {"ruled_out": likeness.is_ruled_out}
            | likeness.model_dump(include={"control", "problem"})
            for name, likeness in self.lineup.items()
        ]

    @property
    def resembles(self) -> str | None:
        """Of the suspects whose evidence has passed the bound, that with the most."""
        named = {
            name: (likeness.convicts, likeness.log10_total)
            for name, likeness in self.lineup.items()
            if likeness.is_named
        }
        return max(named, key=named.__getitem__, default=None)

    @property
    def state(self) -> State:
        """Fraud is final. Unverifiable passes, since an outage can cause it."""
        if self.contradictions or self.evidence_convicts:
            return State.FRAUD
        if self.unverifiable.is_raised:
            return State.UNVERIFIABLE
        return State.NOT_FLAGGED
