# SPDX-License-Identifier: Apache-2.0
"""Where a token stands when the logits, and maybe a seed, fix the winner."""

from functools import cache
from typing import NamedTuple

import numpy as np

from vllm_verify.scores.filters import Edges
from vllm_verify.scores.gaps import log_sum
from vllm_verify.scores.lists import Lists
from vllm_verify.scores.measurements import Filters, TokenErrors

_NUM_CONTENDERS = 12
# A list of five has that many in their true places.
_NUM_FINALISTS = 4
# Noise may have carried the other tokens past a filter.
_SHARE_SURELY_KEPT = 0.95
# Stands for -inf, so that a difference of two is a number.
_RULED_OUT = -1e4


class Finalists(NamedTuple):
    """The likeliest few tokens of each position, and the reported one. In nats."""

    values: np.ndarray
    noise: np.ndarray
    slack: np.ndarray
    is_token: np.ndarray
    """[n, few] each"""
    token: np.ndarray
    token_noise: np.ndarray
    """[n] each"""

    def blocking(self, values: np.ndarray, leads: np.ndarray) -> np.ndarray:
        """[n, any, few] The error that gets each of [n, any] tokens past each of them,
        whose noise is higher by `leads`. No filter cuts one and keeps a less likely."""
        gaps = self.values[:, None] - values[..., None].clip(min=_RULED_OUT)
        return np.minimum(gaps + leads, np.fmax(self.slack[:, None], gaps))


class Margins:
    """A margin against the listed rivals is at most the true one, so a short list
    loses power and never safety."""

    def __init__(
        self, lists: Lists, tokens: np.ndarray, filters: Filters | None
    ) -> None:
        """With no `filters`, any filter may have been on. Then a token need only beat
        those that are likelier, since no filter cuts them and keeps it."""
        self._values = lists.logprobs.clip(min=_RULED_OUT)
        self._token = lists.token_at_most().clip(min=_RULED_OUT)
        self._is_token = lists.ids == tokens[:, None]
        self._gaps = self._values - self._token[:, None]
        self._slack = None
        self._lists = lists
        self._admission = np.zeros(len(tokens))
        if filters is not None:
            edges = Edges(lists, filters)
            self._slack, self._admission = edges.slack(), edges.admission(self._token)
            self._slack_without_trades = cache(edges.slack_without_trades)

    def finalists(self, noise: np.ndarray, temperature: float) -> Finalists:
        if self._slack is not None:
            slack = self._slack_without_trades()
        else:
            filters = self.narrowest_filters(temperature)
            slack = Edges(self._lists, filters).slack_without_trades()
        values, rivals, slack = (
            column[:, :_NUM_FINALISTS].astype(np.float32)
            for column in (self._lists.logprobs, noise[:, 1:], slack)
        )
        is_token = self._is_token[:, :_NUM_FINALISTS]
        token = self._token.astype(np.float32)
        return Finalists(values, rivals, slack, is_token, token, noise[:, 0])

    def narrowest_filters(self, temperature: float) -> Filters:
        """Whatever they were, they kept the tokens that were drawn."""
        scaled, tail = (
            self._values / temperature,
            self._lists.tail_range(temperature)[1],
        )
        shares = np.exp(scaled - np.logaddexp(log_sum(scaled), tail)[:, None])
        ahead = (shares * (self._values > self._token[:, None])).sum(1)
        top_p = np.quantile(ahead, _SHARE_SURELY_KEPT, method="lower")
        return Filters(temperature, top_p=max(top_p, 1e-6))

    def least(self, noise: np.ndarray) -> np.ndarray:
        """[n] The error that the token needs to win. `noise` is [n, 1 + width] in nats:
        the token's, and then the list's."""
        gaps = self._gaps
        # A rival gives way when it is overtaken, or is cut.
        slack = gaps if self._slack is None else self._slack
        blocking = np.minimum(gaps + noise[:, 1:] - noise[:, :1], slack)
        least = np.where(self._is_token, _RULED_OUT, blocking).max(1)
        return np.where(self._admission > 0, np.maximum(least, self._admission), least)

    def winners(self, noise: np.ndarray | None) -> np.ndarray:
        """[n] The listed id that wins with no error, of those that are surely kept."""
        is_kept = self._gaps > 0 if self._slack is None else self._slack > 0
        scores = self._values if noise is None else self._values + noise[:, 1:]
        best = np.where(is_kept, scores, -np.inf).argmax(1)
        return self._lists.ids[np.arange(len(best)), best]

    def token_errors(self, noise: np.ndarray | None = None) -> TokenErrors:
        if noise is None:
            noise = np.zeros((len(self._token), 2), dtype=np.float32)
        least = self.least(noise)
        most, lost = np.full(len(least), np.inf), np.flatnonzero(least > 0)
        scores = self._values[lost] + noise[lost, 1:]
        most[lost] = self._next_to_win(lost, scores, least[lost])
        return TokenErrors(least, most, np.zeros(len(least)))

    def _next_to_win(
        self, rows: np.ndarray, scores: np.ndarray, least: np.ndarray
    ) -> np.ndarray:
        """Each token wins from the error that it needs, up to the next token's."""
        values, is_token = self._values[rows], self._is_token[rows]
        slack = (
            np.full(scores.shape, np.inf) if self._slack is None else self._slack[rows]
        )
        winning = np.where(slack > 0, scores, _RULED_OUT).max(1, keepdims=True)
        nearness = np.fmin(scores - winning, np.where(slack > 0, 0, slack))
        nearest = np.argsort(-nearness, axis=1)[:, :_NUM_CONTENDERS]
        values, scores, slack, is_token = (
            np.take_along_axis(a, nearest, 1) for a in (values, scores, slack, is_token)
        )
        # [n, contender, rival]
        gives_way = slack[:, None]
        if self._slack is None:
            gives_way = values[:, None] - values[:, :, None]
        needed = np.minimum(scores[:, None] - scores[:, :, None], gives_way).max(2)
        needed = np.where(is_token, -np.inf, np.fmax(needed, -slack))
        following = np.where(needed > least[:, None], needed, np.inf).min(1)
        # Past the contenders the tokens lie close, and the range has no width.
        return np.where(is_token.any(1) & (following < np.inf), following, least)
