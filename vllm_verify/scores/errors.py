# SPDX-License-Identifier: Apache-2.0
"""The error in the logits, in nats, that would explain what the executor reported.

An error is a change in the gap between two logits. Think of it as one number that
moves the draw's boundaries up or down: each token wins over a range of errors, and
the validator's own draw over the range that holds 0. Ranges are turned so that the
far end is positive, because noise is as likely one way as the other.
"""

from typing import NamedTuple

import numpy as np

from vllm_verify.scores.gaps import Group, Split, Values, log_odds

# Stands for no limit, since JSON has no infinity.
LARGEST_ERROR = 50.0
# A runner-up further behind than this is too unlikely for its noise to matter.
COMPARED_NATS = 6.0

# Rounding the contract's weights to integers moves a boundary by about this much.
_ROUNDING = 4 / 2**16
# Errors average out over many tokens, but for the part that they share.
_SHARED_VARIANCE = 0.1
# Where only the likeliest tokens can win, several rivals each try their luck, and
# the luckiest one's error is about this much larger than one error.
RIVALRY = 1.15
_RIVALRY_TEMPERATURE = 0.8


class ErrorRange(NamedTuple):
    least: Values
    most: Values
    centring: Values = 0.0
    """The error that has the same effect as a random number of one half."""


def list_errors(
    scaled: np.ndarray, index: np.ndarray, numbers: np.ndarray
) -> ErrorRange:
    """The errors that make each row's entry win, at temperature 1 with no filter."""
    columns = np.arange(scaled.shape[1])
    before, at, after = (
        Group.of(np.where(side(columns, index[:, None]), scaled, -np.inf))
        for side in (np.less, np.equal, np.greater)
    )
    edges = Split(before.mass, at.mass, after.mass).edges()
    return bounded(winning_range(edges, dampings(before, at, after), numbers, 1))


def logprob_errors(own: np.ndarray, claimed: np.ndarray) -> np.ndarray:
    """The error in the gap between the validator's two likeliest of [n, width] tokens.
    NaN if the second is too far behind."""
    index, first = np.arange(len(own)), own.argmax(1)
    others = own.copy()
    others[index, first] = -np.inf
    second = others.argmax(1)
    gap = own[index, first] - others[index, second]
    error = np.abs(claimed[index, first] - claimed[index, second] - gap)
    return np.where(gap < COMPARED_NATS, np.fmin(error, LARGEST_ERROR), np.nan)


def rivalry(temperature: float) -> float:
    return RIVALRY ** coldness(temperature)


def coldness(temperature: float) -> float:
    return max(1 - temperature / _RIVALRY_TEMPERATURE, 0)


def winning_range(
    edges: tuple[Values, Values],
    damping: tuple[Values, Values],
    numbers: np.ndarray,
    temperature: float,
) -> ErrorRange:
    # fmin and fmax take a NaN, which is an edge at an end, as no limit.
    down = np.fmin(log_odds(numbers + _ROUNDING) - edges[0], np.inf) / damping[0]
    up = np.fmax(log_odds(numbers - _ROUNDING) - edges[1], -np.inf) / damping[1]
    is_turned = -down > up
    centring = log_odds(numbers) / np.where(is_turned, -damping[0], damping[1])
    errors = np.maximum(up, -down), np.maximum(down, -up), centring
    return ErrorRange(*(temperature * values for values in errors))


def dampings(before: Group, at: Group, after: Group) -> tuple[Values, Values]:
    return (
        damping_of(before.concentration, at.joined(after).concentration),
        damping_of(before.joined(at).concentration, after.concentration),
    )


def damping_of(left: Values, right: Values) -> Values:
    """How much of an error reaches a boundary, by how concentrated each side is."""
    variance = (np.fmin(left, 1) + np.fmin(right, 1)) / 2
    return np.sqrt(_SHARED_VARIANCE + (1 - _SHARED_VARIANCE) * variance)


def bounded(errors: ErrorRange) -> ErrorRange:
    least, most, centring = np.clip(errors, -LARGEST_ERROR, LARGEST_ERROR)
    return ErrorRange(least, np.maximum(most, least), centring)
