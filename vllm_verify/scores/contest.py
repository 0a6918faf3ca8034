# SPDX-License-Identifier: Apache-2.0
"""Where a token stands when the logits, and maybe a seed, fix the winner."""

import numpy as np

from vllm_verify.scores.filters import Edges
from vllm_verify.scores.lists import Lists
from vllm_verify.scores.measurements import Filters, Standings

_NUM_CONTENDERS = 12
# Stands for -inf, so that a difference of two is a number.
_RULED_OUT = -1e4


class Contest:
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
        self._slack = None
        self._admission = np.zeros(len(tokens))
        if filters is not None:
            edges = Edges(lists, filters)
            self._slack, self._admission = edges.slack(), edges.admission(self._token)

    def least(self, noise: np.ndarray) -> np.ndarray:
        """[n] The error that the token needs to win. `noise` is [n, 1 + width] in nats:
        the token's, and then the list's."""
        gaps = self._values - self._token[:, None]
        # A rival gives way when it is overtaken, or is cut.
        slack = gaps if self._slack is None else self._slack
        blocking = np.minimum(gaps + noise[:, 1:] - noise[:, :1], slack)
        least = np.where(self._is_token, _RULED_OUT, blocking).max(1)
        return np.where(self._admission > 0, np.maximum(least, self._admission), least)

    def standings(self, noise: np.ndarray | None = None) -> Standings:
        if noise is None:
            noise = np.zeros((len(self._token), 2), dtype=np.float32)
        least = self.least(noise)
        most, lost = np.full(len(least), np.inf), np.flatnonzero(least > 0)
        scores = self._values[lost] + noise[lost, 1:]
        most[lost] = self._next_to_win(lost, scores, least[lost])
        return Standings(least, most, np.zeros(len(least)))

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
