# SPDX-License-Identifier: Apache-2.0
"""The error in the logits, in nats, that would explain what the executor reported.

An error is a change in the gap between two logits. Think of it as one number that
moves the draw's boundaries up or down: each token wins over a range of errors, and
the validator's own draw over the range that holds 0. Ranges are turned so that the
far end is positive, because noise is as likely one way as the other.
"""

from typing import NamedTuple

import numpy as np

from vllm.v1.sample.deterministic_utils import MAX_LISTED, WEIGHT_SCALE
from vllm.validation.distance.gaps import Split, Values, log_odds
from vllm.validation.distance.own_list import Group, OwnList
from vllm.validation.distance.rows import Rows
from vllm.validation.draws import DROPPED

# Stands for no limit, since JSON has no infinity.
LARGEST_ERROR = 50.0
# A runner-up further behind than this is too unlikely for its noise to matter.
COMPARED_NATS = 6.0

# Rounding the weights to integers moves a boundary by about this much.
_ROUNDING = 4 / WEIGHT_SCALE
# Errors average out over many tokens, but for the part that they share.
_SHARED_VARIANCE = 0.1
# Where only the likeliest tokens can win, several rivals each try their luck, and
# the luckiest one's error is about this much larger than one error.
_RIVALRY = 1.15
_RIVALRY_TEMPERATURE = 0.8
# A filter's edge follows the best token, so that token's error moves the list too.
_MOVING_EDGE = 1.1


class ErrorRange(NamedTuple):
    least: Values
    most: Values
    centring: Values = 0.0
    """The error that has the same effect as a random number of one half."""


def draw_errors(rows: Rows, kept_set_nats: np.ndarray) -> ErrorRange:
    """The errors under which the draw gives the reported entry.

    The draw is redone on the validator's own list, so no listing can hide a token
    that should have won. But noise also moves a filter's edge: where the executor's
    list explains the token with less error, that counts instead.
    """
    own, token = OwnList(rows), rows.own.token
    if rows.greedy:
        least, most, centring = np.full((3, len(token)), [[-np.inf], [np.inf], [0]])
        explained = least
    else:
        before, at, after = own.groups()
        allowance = rivalry(rows.temperature)
        low, high = _dampings(before, at, after)
        damping = allowance * low, allowance * high
        ours, theirs = (
            _winning_range(split.edges(), damping, rows.draws.numbers, rows.temperature)
            for split in (Split(before.mass, at.mass, after.mass), rows.split)
        )
        least, most, centring = ours
        by_their_list = np.maximum(theirs.least, np.fmin(kept_set_nats, own.exchange()))
        is_drawable = rows.weight != DROPPED
        explained = np.where(is_drawable, np.minimum(least, by_their_list), least)
    # The token that a filter has just cut could overtake a winner.
    overtaken = np.where(rows.is_listed, np.maximum(token - own.best_cut, 0), np.inf)
    most = np.where(least <= 0, np.fmin(most, overtaken / _RIVALRY), most)

    # A token that gets in only by an error has the range up to the next token's.
    admission = own.admission() / _RIVALRY
    needed = np.where(admission > 0, np.maximum(explained, admission), explained)
    below = np.where(rows.head < token[:, None], rows.head, -np.inf).max(1)
    below = np.where(token < rows.head[:, -1], token, below)
    spacing = np.where(admission > 0, (token - below) / _RIVALRY, np.inf)
    is_by_draw = needed == least
    most = np.where(is_by_draw, most, needed + np.fmin(spacing, LARGEST_ERROR))
    errors = np.array([needed, most, centring * is_by_draw]) / _edge_allowance(rows)
    return _bounded(ErrorRange(*errors))


def tail_errors(rows: Rows) -> tuple[Values, Values]:
    """The same for the second draw, inside the tail. NaN where there is none, or
    where the validator's filters cut the token, which `draw_errors` answers for."""
    own = rows.own
    # No token of the tail is much likelier than one at the list's last rank.
    rank = np.count_nonzero(rows.is_id, axis=1).clip(1, MAX_LISTED)
    likeliest = np.exp((rows.head[rows.index, rank - 1] - own.tail) / rows.temperature)
    middle = (own.tail_low + own.tail_high) / 2
    damping = _damping(likeliest / middle, likeliest / (1 - middle))
    errors = _winning_range(
        (log_odds(own.tail_low), log_odds(own.tail_high)),
        (damping, damping),
        rows.draws.tail_numbers,
        rows.temperature,
    )
    applies = ~rows.is_listed & ~np.isnan(own.tail_low) & (not rows.greedy)
    least, most, _ = np.where(applies, _bounded(errors), np.nan)
    return least, most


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
    return _bounded(_winning_range(edges, _dampings(before, at, after), numbers, 1))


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
    return _RIVALRY ** _coldness(temperature)


def _coldness(temperature: float) -> float:
    return max(1 - temperature / _RIVALRY_TEMPERATURE, 0)


def _edge_allowance(rows: Rows) -> float:
    if rows.greedy:
        return 1
    if float(rows.rule.min_p or 0) > 0:
        return _MOVING_EDGE
    return _MOVING_EDGE ** _coldness(rows.temperature) if rows.top_p < 1 else 1


def _winning_range(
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


def _dampings(before: Group, at: Group, after: Group) -> tuple[Values, Values]:
    return (
        _damping(before.concentration, at.joined(after).concentration),
        _damping(before.joined(at).concentration, after.concentration),
    )


def _damping(left: Values, right: Values) -> Values:
    """How much of an error reaches a boundary, by how concentrated each side is."""
    variance = (np.fmin(left, 1) + np.fmin(right, 1)) / 2
    return np.sqrt(_SHARED_VARIANCE + (1 - _SHARED_VARIANCE) * variance)


def _bounded(errors: ErrorRange) -> ErrorRange:
    least, most, centring = np.clip(errors, -LARGEST_ERROR, LARGEST_ERROR)
    return ErrorRange(least, np.maximum(most, least), centring)
