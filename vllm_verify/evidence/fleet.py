# SPDX-License-Identifier: Apache-2.0
"""The bulk of a fleet, as the measure of what is honest for one model."""

import math
from collections.abc import Iterable
from statistics import median, median_low

from vllm_verify.evidence.model_record import CANNOT_BE_FAKED, ModelRecord
from vllm_verify.policies.built_in import BUILT_IN
from vllm_verify.result import DistanceReport

_LEAST_EXECUTORS = 3
# An executor whose error is this many times the middle one's is not of the bulk.
_FAR_FACTOR = 1.5


def bulk_nats(records: Iterable[ModelRecord]) -> float | None:
    """Each executor has one vote. Those that are far from the rest have none, and while
    the others are most of the fleet, the result lies among their errors."""
    errors = list(filter(None, map(_error_of_tokens, records)))
    if len(errors) < _LEAST_EXECUTORS:
        return None
    while max(errors) > (most := _FAR_FACTOR * median_low(errors)):
        errors = [error for error in errors if error <= most]
    return round(median(errors), 3)


def if_credible(bulk: float | None, report: DistanceReport) -> float | None:
    """A calibrated policy outranks a fleet. One that is noisier than the policy grants
    may well be cheating as a whole."""
    assert report.fit
    is_credible = bulk and report.policy in BUILT_IN and bulk <= report.fit.granted_nats
    return bulk if is_credible else None


def _error_of_tokens(record: ModelRecord) -> float | None:
    """Once its interval has a high end. Forged logprobs could pull the line down."""
    for source in CANNOT_BE_FAKED:
        if (meter := record.meters.get(source)) and meter.high < math.inf:
            return meter.estimate and meter.estimate.estimate
    return None
