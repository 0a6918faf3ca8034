# SPDX-License-Identifier: Apache-2.0
"""How likely one answer is under each size of error.

An executor's error is the root mean square difference from the reference in the gap
between two logits, in nats. Each function gives a log likelihood for each of SIZES.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from vllm_verify.policies.noise import LOGISTIC_SCALE, log_chance_of_range
from vllm_verify.result import Likelihoods
from vllm_verify.scores.errors import ErrorRange
from vllm_verify.scores.gaps import log_sum

STEP = 1.5 ** (1 / 3)
SIZES = 0.25 * STEP ** np.arange(-19, 24)
# At this share of positions, the error is this many steps larger.
_SPIKE_SHARE, _SPIKE_STEPS = 0.05, 7
# An answer's errors go together: by steps from the usual size, the share of answers.
_ANSWER_SHARES = {-2: 0.25, 0: 0.5, 2: 0.25}
_REACH = max(_ANSWER_SHARES)
# Whatever the size, so that no one position decides.
_OUTLIER_CHANCE = 1e-3
_VARIANCE = (1 - _SPIKE_SHARE + _SPIKE_SHARE * STEP ** (2 * _SPIKE_STEPS)) * sum(
    share * STEP ** (2 * steps) for steps, share in _ANSWER_SHARES.items()
)
# Each size that some position of some answer may have.
_AT_A_POSITION = (
    SIZES[0]
    * STEP ** np.arange(-_REACH, len(SIZES) + _REACH + _SPIKE_STEPS)
    / math.sqrt(_VARIANCE)
)
_RATES = (1 / (LOGISTIC_SCALE * _AT_A_POSITION)).astype(np.float32)
# The width, in nats, of the range that a reported error stands for.
_RESOLUTION = 0.01


def of_choices(scores: np.ndarray, is_token: np.ndarray) -> np.ndarray:
    """Of tokens that each have the highest of a few [n, width] scores, but for errors.

    With Gumbel errors such a choice is a softmax. That holds given that the token is
    among the few, so a row whose token is not says nothing.
    """
    is_listed = scores > -np.inf
    rows = (is_token & is_listed).any(1) & (is_listed.sum(1) > 1)
    scores, is_token = scores[rows], is_token[rows]
    leads = scores - np.where(is_token, scores, -np.inf).max(1, keepdims=True)
    # numpy is slow to sum along so short an axis.
    odds = sum(
        np.exp(np.multiply.outer(_RATES, lead).clip(-60, 60))
        for lead in leads.T.astype(np.float32)
    )
    return _of_answer(1 / np.asarray(odds), 1 / 2)


@np.errstate(all="ignore")
def of_ranges(errors: ErrorRange) -> np.ndarray:
    """Of tokens that a draw gives for a range of errors. NaN is for none."""
    least, most = (ends[~np.isnan(errors.least)] for ends in errors[:2])
    chances = log_chance_of_range(least, most - least, _AT_A_POSITION[:, None])
    return _of_answer(np.exp(chances), np.minimum(most - least + _RESOLUTION, 1) / 2)


def of_events(
    happened: np.ndarray, chance_at: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Of [n] events, each of which has a chance that depends on the error's size."""
    chances = chance_at(_AT_A_POSITION)[:, None]
    return _of_answer(np.where(happened, chances, 1 - chances), 1 / 2)


def of_reported(errors: np.ndarray) -> np.ndarray:
    """Of the errors in an executor's own logprobs. Their bulk decides here, which is a
    step smaller in this law than in real errors of the same size."""
    least = errors / STEP - _RESOLUTION / 2
    return of_ranges(ErrorRange(least, least + _RESOLUTION))


def _of_answer(chances: np.ndarray, as_outlier: np.ndarray | float) -> np.ndarray:
    """From the [size at a position, n] chance of each position."""
    usual, spike = chances[:-_SPIKE_STEPS], chances[_SPIKE_STEPS:]
    mixed = (1 - _SPIKE_SHARE) * usual + _SPIKE_SHARE * spike
    totals = np.log(mixed + _OUTLIER_CHANCE * as_outlier).sum(1, dtype=float)
    by_answer = [
        totals[_REACH + steps :][: len(SIZES)] + math.log(share)
        for steps, share in _ANSWER_SHARES.items()
    ]
    return log_sum(np.column_stack(by_answer))


def packed(
    own: np.ndarray, excused: np.ndarray | None = None, **fields: Any
) -> Likelihoods:
    """For a result. Only their differences matter."""

    def listed(values: np.ndarray) -> list[float]:
        return (values - own.max()).round(2).tolist()

    others = None if excused is None else listed(excused)
    return Likelihoods(of_sizes=listed(own), excused=others, **fields)
