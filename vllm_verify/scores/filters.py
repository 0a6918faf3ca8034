# SPDX-License-Identifier: Apache-2.0
"""How far tokens are from the filters' edges, as far as a list can show it.

A token changes sides by trading places with the nearest one across an edge, or when
the edge itself moves. Every doubt about the tail goes the executor's way.
"""

import math

import numpy as np

from vllm_verify.scores.gaps import log_odds, log_sum
from vllm_verify.scores.lists import Lists
from vllm_verify.scores.measurements import Filters


class Edges:
    def __init__(self, lists: Lists, filters: Filters) -> None:
        self._temperature = temperature = filters.temperature
        uncut = Filters(temperature)
        self._lists, self._filters = lists, filters if temperature > 0 else uncut
        self._values, self._ceiling = lists.logprobs, lists.ceiling[:, None]
        if self._filters == uncut:
            return
        best = np.maximum(self._values[:, :1], self._ceiling)
        self._min_p_edge = best + temperature * np.log(filters.min_p)
        (least, most), blur = lists.tail_range(temperature), lists.blur / temperature
        self._tail = least[:, None] - blur, most[:, None] + blur

    def slack(self) -> np.ndarray:
        """[n, width] The least error that cuts each entry. Not above 0 if it may be."""
        values, slack = self._values, self._slack_but_for_top_p()
        if self._filters.top_p < 1:
            by_mass = self._by_mass(self._shares(most=False))
            best_cut = np.where(by_mass > 0, -np.inf, values).max(1, keepdims=True)
            by_trade = values - np.maximum(best_cut, self._ceiling)
            slack = np.fmin(slack, np.fmin(by_mass, by_trade.clip(min=0)))
        return slack

    def slack_without_trades(self) -> np.ndarray:
        """The same, where top_p cuts an entry only by the mass ahead of it."""
        slack = self._slack_but_for_top_p()
        if self._filters.top_p < 1:
            by_others = self._nats(1 - self._shares(most=True))
            by_mass = self._by_mass(self._shares(most=False))
            slack = np.fmin(slack, np.fmax(by_mass, by_others))
        return slack

    def _slack_but_for_top_p(self) -> np.ndarray:
        values, filters = self._values, self._filters
        slack = np.full_like(values, np.inf, dtype=float)
        if filters.min_p:
            slack = values - self._min_p_edge
        if filters.top_k:
            slack = np.fmin(slack, values - self._first_past_top_k())
        return slack

    def admission(self, token: np.ndarray) -> np.ndarray:
        """[n] The least error that gets a token with this logprob past the filters."""
        values, filters, needed = self._values, self._filters, np.zeros(len(token))
        if filters.min_p:
            edge = self._min_p_edge[:, 0] - (self._ceiling[:, 0] - values[:, 0]).clip(0)
            needed = np.fmax(needed, edge - token)
        if 0 < filters.top_k <= values.shape[1]:
            needed = np.fmax(needed, values[:, filters.top_k - 1] - token)
        if filters.top_p < 1:
            shares = self._shares(most=True)
            ahead = (shares * (values > token[:, None])).sum(1)
            # The last token that is kept may be in the tail, and as near as can be.
            is_past = shares.cumsum(1) >= filters.top_p
            edge = np.where(is_past, values, -np.inf).max(1)
            needed = np.fmax(needed, np.minimum(-self._nats(ahead), edge - token))
        return needed

    def _first_past_top_k(self) -> np.ndarray:
        top_k, values = self._filters.top_k, self._values
        unlisted = top_k + 1 - np.count_nonzero(values > -np.inf, axis=1)[:, None]
        by_mass = self._temperature * (self._tail[1] - np.log(unlisted.clip(min=1)))
        in_tail = np.minimum(self._ceiling, by_mass)
        if top_k >= values.shape[1]:
            is_lowered = (values < self._ceiling) & (values > -np.inf)
            return np.where(is_lowered.any(1, keepdims=True), self._ceiling, in_tail)
        return np.maximum(values[:, top_k, None], in_tail)

    def _shares(self, most: bool) -> np.ndarray:
        """Of what min_p and top_k keep, with the most or the least in the tail."""
        filters, values = self._filters, self._values
        scaled = np.where(
            values >= self._min_p_edge, values / self._temperature, -np.inf
        )
        tail = np.where(self._ceiling >= self._min_p_edge, self._tail[most], -np.inf)
        if filters.top_k:
            scaled[:, filters.top_k :] = -np.inf
            room = filters.top_k - np.count_nonzero(values >= self._ceiling, axis=1)
            each = self._ceiling / self._temperature
            tail = np.minimum(tail, np.log(room.clip(min=0))[:, None] + each)
        if not (most or self._lists.is_filtered) and (filters.top_k or filters.min_p):
            tail = np.full_like(tail, -math.inf)
        return np.exp(scaled - np.logaddexp(log_sum(scaled)[:, None], tail))

    def _by_mass(self, shares: np.ndarray) -> np.ndarray:
        return self._nats(shares.cumsum(1) - shares)

    def _nats(self, ahead: np.ndarray) -> np.ndarray:
        """The error at which a token with this share ahead of it meets top_p."""
        return self._temperature * (log_odds(self._filters.top_p) - log_odds(ahead))
