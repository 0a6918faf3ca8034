# SPDX-License-Identifier: Apache-2.0
"""Each executor's own noise. The noisiest sets the policy, so it must be honest."""

import math
from contextlib import suppress
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np

from vllm_verify.cli.calibrate.samples import ScoredAnswer, by_executor
from vllm_verify.policies.fitting import LEAST_NATS, MIN_ERRORS, noise_range_of_draws
from vllm_verify.policies.policy import error_range
from vllm_verify.saved.executors import Executor

OUTLIER_FACTOR = 2


class Compared(NamedTuple):
    executor: Executor
    answers: int
    nats: float | None
    """The root mean square of its errors. None if it has too few."""
    is_outlier: bool

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"executor": self.executor.name}


def compare_executors(samples: list[ScoredAnswer]) -> list[Compared]:
    """The noisiest first. An outlier is surely twice as noisy as half of the others."""
    groups = by_executor(samples)
    ranges = {i: found for i, own in enumerate(groups) if (found := _noise(own))}
    compared = []
    for index, own in enumerate(groups):
        least, nats = ranges.get(index, (0, None))
        others = [each for i, (_, each) in ranges.items() if i != index]
        is_outlier = bool(others) and least >= OUTLIER_FACTOR * median_low(others)
        compared.append(Compared(own[0].executor, len(own), nats, is_outlier))
    return sorted(compared, key=lambda each: (-(each.nats or 0), each.executor))


def _noise(samples: list[ScoredAnswer]) -> tuple[float, float] | None:
    """The least that it may well be, and what a fit would take it for."""
    answers = [sample.scores for sample in samples]
    with suppress(ValueError):  # Too few draws.
        errors = np.concatenate([error_range(s, "logprobs").least for s in answers])
        if (count := np.count_nonzero(~np.isnan(errors))) >= MIN_ERRORS:
            nats = max(math.sqrt(np.nanmean(np.square(errors))), LEAST_NATS)
            return nats * math.exp(-2 / math.sqrt(count)), nats
        least, most = noise_range_of_draws([error_range(s, "draws") for s in answers])
        return least.rms, most.rms
    return None
