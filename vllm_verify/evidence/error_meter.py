# SPDX-License-Identifier: Apache-2.0
"""An estimate of an executor's error, with an interval that may be read at any time.

For each size there are two bets: that the error is at least 1.5 times as large, and
that it is at most two thirds as large. Like an Alarm, each starts anew at every answer
from one budget of 1, so it ever reaches ODDS wrongly with a chance of 1 in ODDS. The
interval is what those that have reached it leave.
"""

import math
import time
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from vllm_verify.evidence.alarm import unspent
from vllm_verify.evidence.error_sizes import SIZES
from vllm_verify.result import Likelihoods
from vllm_verify.scores.gaps import log_sum

ODDS = 1000
HALF_LIFE_TOKENS = 2000
# What speaks for an executor is worth less as it ages: its logarithm halves.
HALF_LIFE_SECONDS = 7 * 86400
_BOUND = math.log(ODDS)
# Wealth is kept low, so that an interval follows a change. No bound is hurt by that.
_MOST_WEALTH = 2 * _BOUND
# One answer may be odd, so it takes two to raise the low end. It takes four to lower
# the high end, or an executor that swaps now and then would soon be cleared.
_MOST_RISE, _MOST_FALL = _BOUND, math.log(10)
# A third bet is on a far larger error in this share of answers, with this stake.
_SHARE_SWAPPED, _STAKE_ON_SOME = 0.25, 0.3
# However well the past has ruled a size out, a bet gives it this much weight.
_LEAST_LOG_WEIGHT = -5
_STEPS = np.arange(len(SIZES))[None] - np.arange(len(SIZES))[:, None]
_LARGER, _FAR_LARGER, _SMALLER = _STEPS >= 3, _STEPS >= 9, _STEPS <= -3
_NOTHING = -99.0


class Estimate(NamedTuple):
    """The root mean square error in the gap between two logits."""

    estimate: float
    low: float
    high: float


class ErrorMeter(BaseModel):
    """For one source of evidence. Each list has a natural log for each of SIZES."""

    answers: int = 0
    recent: list[float] = [0.0] * len(SIZES)
    """The likelihood of the recent answers."""
    above: list[float] = [_NOTHING] * len(SIZES)
    above_at_times: list[float] = [_NOTHING] * len(SIZES)
    below: list[float] = [_NOTHING] * len(SIZES)
    """The wealth of each bet."""
    added_at: float = 0.0

    def add(
        self, found: Likelihoods, tokens: int, given_at: float, vouches: bool = True
    ) -> None:
        """Unless the answer `vouches`, it can only speak against its executor."""
        start = math.log(_start(self.answers))
        weights = np.maximum(self.recent, _LEAST_LOG_WEIGHT)
        if found.accuses:
            self._bet_on_larger(found, start, weights)
        freshness = vouches * _left_after(self.added_at - given_at)
        fall = _log_gains_below(found, weights).clip(max=freshness * _MOST_FALL)
        self.below = _after(self._below_at(given_at), start, fall)
        self.answers, self.added_at = self.answers + 1, max(self.added_at, given_at)
        if found.is_followed:
            self._add_to_recent(np.array(found.of_sizes), tokens)

    def add_repeat(self, found: Likelihoods) -> None:
        """It may share its errors with an earlier answer, so it proves nothing. But if
        it fits badly, it takes back what spoke for the executor."""
        fall = _log_gains_below(found, np.zeros(len(SIZES)))
        self.below = _after(self.below, -math.inf, fall.clip(max=0))

    def _bet_on_larger(
        self, found: Likelihoods, start: float, weights: np.ndarray
    ) -> None:
        rise = log_gains_above(found, _LARGER, weights).clip(max=_MOST_RISE)
        far = log_gains_above(found, _FAR_LARGER) + math.log(_SHARE_SWAPPED)
        at_times = np.logaddexp(math.log(1 - _SHARE_SWAPPED), far).clip(max=_MOST_RISE)
        low = self.low
        self.above = _after(self.above, start, rise)
        self.above_at_times = _after(self.above_at_times, start, at_times)
        # A bet that has just won is given a lead, so that a state does not flap.
        for index in np.flatnonzero((low < SIZES) & (self.low >= SIZES)):
            self.above[index] = max(self.above[index], 1.5 * _BOUND)

    @property
    def low(self) -> float:
        return _low_end(tuple(self.above), tuple(self.above_at_times))

    @property
    def high(self) -> float:
        left = _left_after(time.time() - self.added_at)
        ruled_out = (i for i, own in enumerate(self.below) if own * left >= _BOUND)
        return next((float(SIZES[index]) for index in ruled_out), math.inf)

    @property
    def estimate(self) -> Estimate | None:
        """None until either end of the interval is known."""
        low, high = self.low, self.high
        if not any(self.recent) or (not low and high == math.inf):
            return None
        high = min(high if high > low else math.inf, SIZES[-1])
        sizes = min(max(likeliest(self.recent), low), high), low, high
        return Estimate(*(round(float(size), 3) for size in sizes))

    def progress_below(self, size: float) -> float:
        """From 0 to 1, at which `high` is at most this size, and on to 2."""
        wealth = self._below_at(time.time())[size >= SIZES].max(initial=0)
        return float(wealth / _BOUND)

    def _below_at(self, moment: float) -> np.ndarray:
        below = np.array(self.below)
        return np.minimum(below, below * _left_after(moment - self.added_at))

    def _add_to_recent(self, own: np.ndarray, tokens: int) -> None:
        has_changed = not self.low <= likeliest(self.recent) <= self.high
        kept = 0 if has_changed else 0.5 ** (tokens / HALF_LIFE_TOKENS)
        total = kept * np.array(self.recent) + own
        self.recent = (total - total.max()).round(2).tolist()


@lru_cache(256)  # A state or a page asks for it dozens of times.
def _low_end(above: tuple[float, ...], at_times: tuple[float, ...]) -> float:
    stakes = np.log([[1 - _STAKE_ON_SOME], [_STAKE_ON_SOME]])
    wealth = np.logaddexp(*(stakes + [above, at_times]))
    return float(SIZES[wealth >= _BOUND].max(initial=0))


def likeliest(log_likelihoods: np.ndarray | list[float]) -> float:
    """The mean of the sizes' logs, which unlike the peak lies between the steps."""
    weights = np.exp(log_likelihoods - np.max(log_likelihoods))
    return float(np.exp((np.log(SIZES) * weights).sum() / weights.sum()))


def log_gains_above(
    found: Likelihoods, sizes: np.ndarray = _LARGER, weights: np.ndarray | float = 0
) -> np.ndarray:
    """Of the bet against each size that the error is larger."""
    honest = np.array(found.excused or found.of_sizes)
    return _mixture(found, sizes, weights) - honest


def _log_gains_below(found: Likelihoods, weights: np.ndarray) -> np.ndarray:
    if found.strictly:
        found = found.model_copy(update={"of_sizes": found.strictly})
    return _mixture(found, _SMALLER, weights) - found.of_sizes


def _mixture(
    found: Likelihoods, sizes: np.ndarray, weights: np.ndarray | float
) -> np.ndarray:
    """The likelihood, as a mean over each row of `sizes`."""
    weights = np.where(sizes, weights, -np.inf)
    with np.errstate(all="ignore"):
        mean = log_sum(weights + found.of_sizes) - log_sum(weights)
    return np.where(sizes.any(1), mean + found.log_prior, -np.inf)


def _start(answers: int) -> float:
    """Half of the budget is for the first answer."""
    return (unspent(answers) - unspent(answers + 1) + (answers == 0)) / 2


def _after(
    wealth: np.ndarray | list[float], start: float, gains: np.ndarray
) -> list[float]:
    wealth = (np.logaddexp(wealth, start) + gains).clip(_NOTHING, _MOST_WEALTH)
    return (np.floor(100 * wealth) / 100).tolist()


def _left_after(seconds: float) -> float:
    return 0.5 ** (max(seconds, 0) / HALF_LIFE_SECONDS)
