# SPDX-License-Identifier: Apache-2.0
"""What the validator's model says about each position of someone else's answer."""

from typing import NamedTuple

import numpy as np

from vllm.v1.sample.deterministic_utils import MAX_LISTED
from vllm_verify.scores.lists import Lists, Tail

# Honest noise moves a filter's edge. Tokens this close to it count as in or out,
# whichever suits the executor.
EDGE_SLACK_NATS = 0.25
EDGE_SLACK_TOP_P = 0.02

_NUM_SCALARS = 6
# For an answer with no artifact: the list, and the crowds that its tail is counted in.
LIST_WIDTH, NUM_CROWDS, CROWD_NATS = 64, 96, 0.25


class Measurements(NamedTuple):
    """One row per position. Logprobs are after penalties and masks, before
    temperature. A set's logprob is the contract's T * log(sum(exp(logprob / T)))."""

    token: np.ndarray
    """[n] The reported token's logprob."""
    survivors: np.ndarray
    """[n] The logprob of the set that min_p and top_k keep."""
    tail: np.ndarray
    """[n] The logprob of the set that all filters keep, less the listed ids."""
    tail_low: np.ndarray
    tail_high: np.ndarray
    """[n] The numbers that could pick the reported token inside the tail. NaN where
    it is listed or the filters exclude it."""
    head_ids: np.ndarray
    head: np.ndarray
    """[n, MAX_LISTED] The model's most likely tokens, and their logprobs."""
    listed: np.ndarray
    """[n, width] The logprobs of the ids that the executor listed."""
    edge: np.ndarray
    """[n] The lowest logprob that the filters keep."""

    @classmethod
    def unpack(cls, packed: np.ndarray) -> "Measurements":
        """Split the one array in which the fields, in order, leave the engine.

        They are views, so all have its type: float32, which holds any id exactly.
        """
        edges = np.cumsum((_NUM_SCALARS, MAX_LISTED, MAX_LISTED))
        scalars, head_ids, head, listed = np.split(packed, edges, 1)
        token, survivors, tail, low, high, edge = scalars.T
        return cls(token, survivors, tail, low, high, head_ids, head, listed, edge)


@np.errstate(divide="ignore")
def unpack_lists(packed: np.ndarray) -> Lists:
    edges = np.cumsum((1, LIST_WIDTH, LIST_WIDTH, NUM_CROWDS))
    token, ids, head, counts, listed = np.split(packed, edges, 1)
    depths = CROWD_NATS * (np.arange(NUM_CROWDS, dtype=np.float32) + 0.5)
    return Lists(
        np.where(head > -np.inf, ids, -1).astype(np.int64),
        np.ascontiguousarray(head),
        token[:, 0],
        head[:, -1],
        (Tail(head[:, -1:] - depths, np.log(counts)),),
        is_shaped=True,
        blur=CROWD_NATS / 2,
        listed=listed[:, ::2],
        listed_raw=listed[:, 1::2],
    )


class ReportedLogprobs(NamedTuple):
    """What a response's `logprobs` need."""

    token: np.ndarray
    rank: np.ndarray
    """[n, 1] each"""
    top_ids: np.ndarray
    top: np.ndarray
    listed: np.ndarray

    @classmethod
    def unpack(cls, packed: np.ndarray, num_top: int) -> "ReportedLogprobs":
        return cls(*np.split(packed, np.cumsum((1, 1, num_top, num_top)), 1))
