# SPDX-License-Identifier: Apache-2.0
"""As much of a validator's result as the auditor reads. docs/api.md has it all."""

import math
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, FiniteFloat


class Distance(BaseModel):
    model_config = ConfigDict(extra="allow")

    log10_evidence: FiniteFloat
    counts: bool = True
    positions: dict[str, list[Any]] | None = None


class Result(BaseModel):
    model_config = ConfigDict(extra="allow")

    verdict: Literal["honest", "fraud", "inconclusive"]
    reason: str | None = None
    detail: str | None = None
    fault: str | None = None
    unchecked: list[str] = []
    distance: Distance | None = None
    choices: list["Result"] | None = None


def fraud_threshold(false_fraud_bound: float) -> float:
    """The log10 evidence that an honest executor reaches with at most this chance."""
    return -math.log10(false_fraud_bound)


def counted_report(result: Any) -> Any:
    """Stage 2's report, unless a difference between the parties excuses it.

    It takes a Result, or vLLM's own ValidationResponse.
    """
    # With several choices it is the worst one's, which is no fair sample.
    if (report := result.distance) is None or result.choices:
        return None
    if "counts" not in report.model_fields_set:  # From an older validator.
        return None if result.reason == "setup_differs" else report
    return report if report.counts else None
