# SPDX-License-Identifier: Apache-2.0
"""Adds up the evidence of a fixed set of answers, such as those held out of a fit.

Evidence multiplies across answers whose random numbers are independent, and the
product keeps the false-fraud bound of a single answer. To watch an executor, use
a Ledger: in a product, honest answers bank credit against later cheating.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from vllm_verify.result import DistanceReport, ValidationResponse


def fraud_threshold(false_fraud_bound: float) -> float:
    """The log10 evidence that an honest executor reaches with at most this chance."""
    return -math.log10(false_fraud_bound)


def counted_report(result: ValidationResponse) -> DistanceReport | None:
    """Stage 2's report, unless a difference between the parties excuses it."""
    # With several choices it is the worst one's, which is no fair sample.
    if (report := result.distance) is None or result.choices:
        return None
    return report if report.counts else None


def pooled_evidence(report: DistanceReport) -> float:
    as_drawn = report.log10_evidence_as_drawn
    return report.log10_evidence if as_drawn is None else as_drawn


@dataclass
class Pool:
    """Add an answer only if its base seed is new: a repeat is no new evidence."""

    false_fraud_bound: float = 1e-6
    answers: int = 0
    log10_evidence: float = 0.0

    def add(self, log10_evidence: float) -> None:
        self.answers += 1
        self.log10_evidence += float(log10_evidence)

    def extend(self, log10_evidence: Iterable[float]) -> "Pool":
        for value in log10_evidence:
            self.add(value)
        return self

    @property
    def is_fraud(self) -> bool:
        return self.log10_evidence >= fraud_threshold(self.false_fraud_bound)
