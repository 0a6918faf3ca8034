# SPDX-License-Identifier: Apache-2.0
"""How much nearer an answer is to one model than to another, at each position.

Each score changes its sign if the two models change places, and hardly changes if one
of them is made sharper. So a provider's temperature or filters favour neither.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vllm_verify.scores.filters import Edges
from vllm_verify.scores.gaps import log_sum
from vllm_verify.scores.lists import Lists, Tail
from vllm_verify.scores.measurements import Filters
from vllm_verify.wire.logprobs import LOGPROB_FLOOR

Pair = tuple[Lists, Lists]
"""The claimed model's, and then the suspect's."""

_MOST_ENTRIES = 20
_TEMPERATURES = np.array([0.25, 0.4, 0.6, 0.8, 1.0, 1.3, 1.7, 2.2])
# No one position may decide the temperature.
_LEAST_LOG_CHANCE = -16.0
# How far below the end of a list the tokens that it leaves out are taken to be.
_TAIL_DEPTH, _UNLISTED_DEPTH = 2.0, 0.5
# For the seeded draw: multiples of the temperature, and errors in nats that blur it.
_MULTIPLES = np.array([0.6, 0.8, 1.0, 1.3, 1.7, 2.2], dtype=np.float32)
_BLURS = np.array([0.25, 0.5, 0.9], dtype=np.float32)
_LEAST_SEEDED_LOG_CHANCE = -6.0
# A rival that a filter cuts by less than this may have been in the draw.
_NEARLY_KEPT = 0.3
_NUM_COMPARED = 5


def alike(pair: Pair) -> Pair:
    """Cut to one width, with one guess at the tail, so that neither list knows more."""
    width = min(_MOST_ENTRIES, *((lists.ids >= 0).sum(1).max() for lists in pair))
    is_unknown = np.isnan(pair[0].token + pair[1].token)

    def cut(lists: Lists) -> Lists:
        ids, logprobs = lists.ids[:, :width], lists.logprobs[:, :width]
        rest = np.column_stack((lists.logprobs[:, width:], lists.tail_range(1)[0]))
        ceiling = np.fmax(logprobs[:, -1], lists.ceiling)
        level = (ceiling - _TAIL_DEPTH).clip(min=LOGPROB_FLOOR)
        tail = Tail(level[:, None], (log_sum(rest) - level)[:, None])
        token = np.where(is_unknown, np.fmax(lists.token, ceiling), lists.token)
        own = Lists(ids, logprobs, token, ceiling, (tail,))
        return replace(own, is_shaped=lists.is_shaped, is_filtered=lists.is_filtered)

    return cut(pair[0]), cut(pair[1])


def by_tokens(pair: Pair, is_skipped: np.ndarray) -> np.ndarray:
    """[n] The log of how much likelier the suspect finds each token."""
    claimed, suspect = (_log_chances(lists, is_skipped) for lists in pair)
    return suspect - claimed


def _log_chances(lists: Lists, is_skipped: np.ndarray) -> np.ndarray:
    """At the temperatures that suit the tokens before."""
    scales = _TEMPERATURES[:, None]
    tails = np.array([lists.tails[0].log_mass(each) for each in _TEMPERATURES])
    totals = np.logaddexp(log_sum(lists.logprobs / scales[..., None]), tails)
    chances = np.fmax(lists.token / scales - totals, _LEAST_LOG_CHANCE)
    return _in_turn(np.where(is_skipped, 0, chances))  # Their lists may be empty.


def _in_turn(chances: np.ndarray) -> np.ndarray:
    """Of [hypothesis, n] log chances: each by the hypotheses that suit those before."""
    return np.diff(log_sum(chances.cumsum(1, float).T), prepend=np.log(len(chances)))


def is_listed_by_both(pair: Pair, tokens: np.ndarray) -> np.ndarray:
    return np.all([(lists.ids == tokens[:, None]).any(1) for lists in pair], axis=0)


def seeded_chances(
    pair: Pair, tokens: np.ndarray, filters: Filters, noises: Sequence[np.ndarray]
) -> np.ndarray:
    """[2, n] The log chance that the token wins on each list, whose noise in nats is
    [n, width]. 0 unless both list it."""
    found, is_listed = [], is_listed_by_both(pair, tokens)
    for lists, noise in zip(pair, noises, strict=True):
        is_token = lists.ids == tokens[:, None]
        is_drawn = is_token | (Edges(lists, filters).slack() > -_NEARLY_KEPT)
        values = np.where(is_drawn, lists.logprobs, -np.inf).astype(np.float32)
        scores = np.multiply.outer(
            1 / _BLURS, values + _MULTIPLES[:, None, None] * noise
        )
        scores = scores.reshape(-1, *values.shape)
        own = scores[:, np.arange(len(tokens)), is_token.argmax(1)]
        chances = np.fmax(own - log_sum(scores), _LEAST_SEEDED_LOG_CHANCE)
        found.append(_in_turn(chances * is_listed))
    return np.array(found)


def logprob_errors(pair: Pair, ids: np.ndarray, reported: np.ndarray) -> np.ndarray:
    """[2, n] The root mean square error in a gap between two of them, in nats."""
    ids, reported = ids[:, :_NUM_COMPARED], reported[:, :_NUM_COMPARED]
    is_usable = (ids >= 0) & (reported > LOGPROB_FLOOR)
    counts = is_usable.sum(1, keepdims=True)

    def centred(values: np.ndarray) -> np.ndarray:
        values = np.where(is_usable, values, 0)
        return (values - values.sum(1, keepdims=True) / counts.clip(min=1)) * is_usable

    own = [centred(_listed_or_less(lists, ids)) for lists in pair]
    # All three get one size, since the reported ones may be at any temperature.
    size = np.mean([np.linalg.norm(values) for values in own])
    theirs, *ours = (v * size / np.linalg.norm(v) for v in (centred(reported), *own))
    squares = np.square(np.array(ours) - theirs).sum(2)
    return np.sqrt(2 * squares / np.where(counts > 1, counts - 1, np.nan)[:, 0])


def gap_between(pair: Pair) -> float:
    """The root mean square difference, in nats, in the gap between the top two."""
    errors = []
    for first, second in pair, pair[::-1]:
        is_pair = first.ids[:, 1:2].max(1, initial=-1) >= 0
        both = first.logprobs[:, :2] - _listed_or_less(second, first.ids[:, :2])
        errors += np.diff(both[is_pair]).ravel().tolist()
    return float(np.sqrt(np.square(errors).sum() / max(len(errors), 1)))


def _listed_or_less(lists: Lists, ids: np.ndarray) -> np.ndarray:
    return np.fmax(lists.look_up(ids), lists.ceiling[:, None] - _UNLISTED_DEPTH)
