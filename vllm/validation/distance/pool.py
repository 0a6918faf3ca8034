# SPDX-License-Identifier: Apache-2.0
"""Adds up the evidence of a fixed set of answers, such as those held out of a fit.

Evidence multiplies across answers whose random numbers are independent, and the
product keeps the false-fraud bound of a single answer. To watch an executor, use
a Ledger: in a product, honest answers bank credit against later cheating.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from vllm_audit.verdicts.result import counted_report as counted_report
from vllm_audit.verdicts.result import fraud_threshold as fraud_threshold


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
