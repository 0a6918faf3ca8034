# SPDX-License-Identifier: Apache-2.0
"""What the validator's model says about each position of someone else's answer."""

from typing import NamedTuple

import numpy as np

from vllm.v1.sample.deterministic_utils import MAX_LISTED, DrawRule

# Honest noise moves a filter's edge. Tokens this close to it count as in or out,
# whichever suits the executor.
EDGE_SLACK_NATS = 0.25
EDGE_SLACK_TOP_P = 0.02

_NUM_SCALARS = 6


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
    edge: np.ndarray | None = None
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


class View(NamedTuple):
    """One assumption about how a bare answer was drawn."""

    filters: DrawRule
    temperature: float
    is_seeded: bool = False
    """By stock vLLM's noise. Otherwise by any exact sampler."""
    frees_seen: bool = False
    """Unknown penalties may have moved every token that has come before."""

    @property
    def has_winner(self) -> bool:
        """Whether the logits fix the token."""
        return self.is_seeded or self.temperature == 0


class Standings(NamedTuple):
    """[n] each, in nats: where the reported token stands under one View."""

    least: np.ndarray
    most: np.ndarray
    """With a winner, the range of errors under which it is this token. With none, the
    tempered odds of the likelier tokens against the rest, without and with it."""
    admission: np.ndarray
    """With no winner, the error that gets it past the filters."""


NUM_BEST = 4


class BareMeasurements(NamedTuple):
    """The same for an answer with no artifact. It has a few numbers a position."""

    token: np.ndarray
    best: np.ndarray
    """[n, NUM_BEST] The highest logprobs."""
    standings: tuple[Standings, ...]
    """One for each View."""
    listed: np.ndarray
    listed_raw: np.ndarray
    """[n, width] After penalties and bias, and before."""

    @classmethod
    def unpack(cls, packed: np.ndarray, num_views: int) -> "BareMeasurements":
        edges = np.cumsum((1, NUM_BEST, len(Standings._fields) * num_views))
        token, best, views, listed = np.split(packed, edges, 1)
        standings = (Standings(*view.T) for view in np.split(views, num_views, 1))
        return cls(token[:, 0], best, tuple(standings), listed[:, ::2], listed[:, 1::2])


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
