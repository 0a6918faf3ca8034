# SPDX-License-Identifier: Apache-2.0
"""Estimates how large an executor's errors against the reference are, in nats."""

import math
from typing import NamedTuple

import numpy as np

from vllm_verify.policies.noise import Noise, Spikes, Stretches
from vllm_verify.result import PositionScores
from vllm_verify.scores.errors import ErrorRange

GRID = np.geomspace(0.01, 5, 28)
_SHAPE = Noise(
    nats=1,
    spikes=Spikes(share=0.02, factor=2),
    stretches=Stretches(share=0.02, factor=1.3, length=32),
)
# The log chance of a position that no size explains, for a range and for a point.
_OF_AN_OUTLIER = {"draws": math.log(1e-3), "logprobs": math.log(1e-10)}
# For 99%, and three times that because an answer's errors are not independent.
_INTERVAL_NATS = 10
_FINE = np.geomspace(GRID[0], GRID[-1], 28 * 16)


class Estimate(NamedTuple):
    """The root mean square error in the gap between two logits."""

    estimate: float
    low: float
    high: float


@np.errstate(all="ignore")
def log_likelihoods(positions: PositionScores) -> dict[str, np.ndarray]:
    """Of each size in GRID, by the tokens that a seed or greed fixes, and by the
    reported logprobs. The two stay apart, because logprobs can be forged."""
    least, most, reported = (
        np.array(positions[name], dtype=float)
        for name in ("least_error", "most_error", "logprob_error")
    )
    ranges = {
        "draws": ErrorRange(least, most),
        "logprobs": ErrorRange(reported, reported),
    }
    return {
        source: np.logaddexp(
            _SHAPE.log_chances(errors, GRID), _OF_AN_OUTLIER[source]
        ).sum(1)
        for source, errors in ranges.items()
        if not np.isnan(errors.least).all()
    }


def estimate_of(log_likelihoods: np.ndarray) -> Estimate | None:
    """None while any large error is still possible."""
    near = slice(max((best := log_likelihoods.argmax()) - 1, 0), best + 2)
    curve = np.interp(np.log(_FINE), np.log(GRID), log_likelihoods)
    if len(GRID[near]) == 3 and np.ptp(log_likelihoods[near]):
        # Many tokens make the peak narrower than the grid.
        peak = np.polyfit(np.log(GRID[near]), log_likelihoods[near], 2)
        is_near = (GRID[near][0] <= _FINE) & (GRID[near][-1] >= _FINE)
        curve[is_near] = np.polyval(peak, np.log(_FINE[is_near]))
    possible = _FINE[curve >= curve.max() - _INTERVAL_NATS]
    if possible[-1] == _FINE[-1] and possible[0] < 1:
        return None
    sizes = _FINE[curve.argmax()], possible[0] * (possible[0] > GRID[0]), possible[-1]
    return Estimate(*(round(float(size), 3) for size in sizes))
