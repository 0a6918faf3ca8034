# SPDX-License-Identifier: Apache-2.0
"""The errors under which the contract's draw gives each reported token."""

import numpy as np

from vllm.v1.sample.deterministic_utils import MAX_LISTED
from vllm.validation.draws import DROPPED
from vllm.validation.scoring.own_list import ValidatorListing
from vllm.validation.scoring.rows import ComparedPositions
from vllm_verify.scores import errors
from vllm_verify.scores.errors import LARGEST_ERROR, RIVALRY, ErrorRange
from vllm_verify.scores.gaps import Split, Values, log_odds

# A filter's edge follows the best token, so that token's error moves the list too.
_MOVING_EDGE = 1.1
# Where both lists are the same, only rounding sets their errors apart.
_ROUNDING_NATS = 1e-4


def draw_errors(rows: ComparedPositions, kept_set_nats: np.ndarray) -> ErrorRange:
    """The errors under which the draw gives the reported entry.

    The draw is redone on the validator's own list, so no listing can hide a token
    that should have won. But noise also moves a filter's edge: where the executor's
    list explains the token with less error, that counts instead.
    """
    own, token = ValidatorListing(rows), rows.own.token
    if rows.greedy:
        least, most, centring = np.full((3, len(token)), [[-np.inf], [np.inf], [0]])
        explained = least
    else:
        before, at, after = own.groups()
        allowance = errors.rivalry(rows.temperature)
        low, high = errors.dampings(before, at, after)
        damping = allowance * low, allowance * high
        ours, theirs = (
            errors.winning_range(
                split.edges(), damping, rows.draws.numbers, rows.temperature
            )
            for split in (Split(before.mass, at.mass, after.mass), rows.split)
        )
        least, most, centring = ours
        by_their_list = np.maximum(theirs.least, np.fmin(kept_set_nats, own.exchange()))
        is_drawable = rows.weight != DROPPED
        explained = np.where(is_drawable, np.minimum(least, by_their_list), least)
    # The token that a filter has just cut could overtake a winner.
    overtaken = np.where(rows.is_listed, np.maximum(token - own.best_cut, 0), np.inf)
    most = np.where(least <= 0, np.fmin(most, overtaken / RIVALRY), most)

    # A token that gets in only by an error has the range up to the next token's.
    admission = own.admission() / RIVALRY
    needed = np.where(admission > 0, np.maximum(explained, admission), explained)
    below = np.where(rows.head < token[:, None], rows.head, -np.inf).max(1)
    below = np.where(token < rows.head[:, -1], token, below)
    spacing = np.where(admission > 0, (token - below) / RIVALRY, np.inf)
    is_by_draw = np.isclose(needed, least, rtol=0, atol=_ROUNDING_NATS)
    most = np.where(is_by_draw, most, needed + np.fmin(spacing, LARGEST_ERROR))
    found = np.array([needed, most, centring * is_by_draw]) / _edge_allowance(rows)
    return errors.bounded(ErrorRange(*found))


def tail_errors(rows: ComparedPositions) -> tuple[Values, Values]:
    """The same for the second draw, inside the tail. NaN where there is none, or
    where the validator's filters cut the token, which `draw_errors` answers for."""
    own = rows.own
    applies = ~rows.is_listed & ~np.isnan(own.tail_low) & (not rows.greedy)
    if not applies.any():
        return (np.full(len(applies), np.nan),) * 2
    # No token of the tail is much likelier than one at the list's last rank.
    rank = np.count_nonzero(rows.is_id, axis=1).clip(1, MAX_LISTED)
    likeliest = np.exp((rows.head[rows.index, rank - 1] - own.tail) / rows.temperature)
    middle = (own.tail_low + own.tail_high) / 2
    damping = errors.damping_of(likeliest / middle, likeliest / (1 - middle))
    found = errors.winning_range(
        (log_odds(own.tail_low), log_odds(own.tail_high)),
        (damping, damping),
        rows.draws.tail_numbers,
        rows.temperature,
    )
    least, most, _ = np.where(applies, errors.bounded(found), np.nan)
    return least, most


def _edge_allowance(rows: ComparedPositions) -> float:
    if rows.greedy:
        return 1
    if float(rows.rule.min_p or 0) > 0:
        return _MOVING_EDGE
    return _MOVING_EDGE ** errors.coldness(rows.temperature) if rows.top_p < 1 else 1
