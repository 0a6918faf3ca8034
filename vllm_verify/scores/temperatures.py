# SPDX-License-Identifier: Apache-2.0
"""Which temperature an answer's tokens were drawn at."""

from collections.abc import Sequence

import numpy as np

from vllm_verify.scores.gaps import log_sum
from vllm_verify.scores.lists import Lists

GRID = 0.05, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.15, 1.3, 1.5, 2.0
# No one position may decide.
_LEAST_LOG_CHANCE = -8.0
# Few filters cut inside of these.
_NUM_COMPARED = 8
# A position is open if its likeliest token has less than this chance.
_CERTAIN = 0.95
# Even in free text, a temperature leaves open little more than its own share of the
# positions. A policy's margin covers a draw that is half as warm as this assumes.
_WARMTH_OF_OPEN_SHARE, _ASSUMED_RANGE = 1.8, (0.1, 0.75)


def coldest_possible(processed: Lists) -> float:
    """The temperature to allow for, in lists that have an unknown one in them."""
    num_open = np.count_nonzero(processed.logprobs[:, 0] < np.log(_CERTAIN))
    share = num_open / (len(processed) + 4)  # A few positions may be open by chance.
    return float(np.clip(_WARMTH_OF_OPEN_SHARE * share, *_ASSUMED_RANGE))


def among_likeliest(
    lists: Lists, tokens: np.ndarray, is_kept: np.ndarray, temperatures: Sequence[float]
) -> np.ndarray:
    """[temperature, n] The token's log chance among the first entries that the filters
    surely keep, or 0 if it is not one of them."""
    first = slice(_NUM_COMPARED)
    values = np.where(is_kept[:, first], lists.logprobs[:, first], -np.inf)
    token = np.where(lists.ids[:, first] == tokens[:, None], values, -np.inf).max(1)
    scales = np.array(temperatures)[:, None]
    chances = token / scales - log_sum(values / scales[..., None])
    return np.where(token > -np.inf, chances.clip(min=_LEAST_LOG_CHANCE), 0)


def among_all(lists: Lists, tokens: np.ndarray, temperature: float) -> np.ndarray:
    """[n] The same with no filter, and with the tail as one token."""
    tail = lists.tail_range(temperature)[1]
    is_listed = (lists.ids == tokens[:, None]).any(1)
    token = np.where(is_listed, lists.token_at_most() / temperature, tail)
    total = np.logaddexp(log_sum(lists.logprobs / temperature), tail)
    return np.fmax(token - total, _LEAST_LOG_CHANCE)
