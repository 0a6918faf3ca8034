# SPDX-License-Identifier: Apache-2.0
"""Where a token stands when no seed fixes it: what lies above it, and what below."""

import numpy as np

from vllm_verify.scores.filters import Edges
from vllm_verify.scores.gaps import log_sum
from vllm_verify.scores.lists import Lists
from vllm_verify.scores.measurements import Filters, TokenErrors


def rank_errors(
    lists: Lists, tokens: np.ndarray, temperature: float, filters: Filters | None
) -> TokenErrors:
    """A tail that is not known is taken at its heaviest, and as one token."""
    token = lists.token_at_most()[:, None]
    is_listed = (lists.ids == tokens[:, None]).any(1, keepdims=True)
    values = lists.logprobs
    side = np.where(is_listed, np.sign(values - token), 1)
    if len(lists.tails) == 1:
        ((levels, log_counts),) = lists.tails
        tail = levels / temperature + log_counts
        own = np.argmin(np.abs(levels - token), 1)[:, None]
        tail_side = np.where(is_listed, -1, np.sign(own - np.arange(levels.shape[1])))
    else:
        tail = lists.tail_range(temperature)[1][:, None]
        tail_side = np.where(is_listed, -1, 0)
    scaled, side = np.hstack((values / temperature, tail)), np.hstack((side, tail_side))
    above, at, below = (
        log_sum(np.where(side == s, scaled, -np.inf)) for s in (1, 0, -1)
    )
    at = np.maximum(at, token[:, 0] / temperature)
    least, most = above - np.logaddexp(at, below), np.logaddexp(above, at) - below
    admission = np.zeros(len(tokens))
    if filters is not None:
        admission = Edges(lists, filters).admission(token[:, 0])
    return TokenErrors(temperature * least, temperature * most, admission)
