# SPDX-License-Identifier: Apache-2.0
"""How far a random number is from picking a token. Every argument may be an array.

Honest noise is a small shift in nats. Divided by a low temperature, it can move
nearly all of a position's probability. So a gap in probability counts for at most a
quarter of the shift that would close it, which is what it moves at temperature 1.
"""

from typing import Any, NamedTuple

import numpy as np

Values = Any
"""An array, or one float."""


class Split(NamedTuple):
    """A list's tempered logprobs, summed before, at and after one entry."""

    before: Values
    at: Values
    after: Values

    @classmethod
    def around(cls, scaled: np.ndarray, index: Values) -> "Split":
        columns, index = np.arange(scaled.shape[-1]), np.asarray(index)[..., None]
        return cls(
            log_sum(np.where(columns < index, scaled, -np.inf)),
            np.take_along_axis(scaled, index, -1)[..., 0],
            log_sum(np.where(columns > index, scaled, -np.inf)),
        )

    def edges(self) -> tuple[Values, Values]:
        """The log-odds of the lowest and the highest number that pick the entry."""
        return (
            self.before - np.logaddexp(self.at, self.after),
            np.logaddexp(self.before, self.at) - self.after,
        )

    def gap(self, number: Values, temperature: float) -> Values:
        """How far the random number is from picking the entry."""
        low, high = self.edges()
        odds = log_odds(number)
        # An edge that is NaN has no mass on either side, and so no gap.
        edge = np.where(low > odds, low, np.where(high < odds, high, odds))
        distance = np.abs((1 + np.tanh(edge / 2)) / 2 - number)
        gap = capped(distance, temperature * np.abs(edge - odds))
        is_empty = np.maximum(np.maximum(self.before, self.at), self.after) == -np.inf
        return np.where(is_empty, 1.0, gap)


class Group(NamedTuple):
    """Some tokens, by the logs of the sums of their shares and of their squares."""

    mass: Values
    squares: Values

    @classmethod
    def of(cls, scaled: np.ndarray) -> "Group":
        best = np.maximum(scaled.max(-1), np.finfo(scaled.dtype).min / 2)
        weights = np.exp(scaled - best[:, None])
        squares = np.einsum("ij,ij->i", weights, weights)
        return cls(best + np.log(weights.sum(-1)), 2 * best + np.log(squares))

    def joined(self, other: "Group") -> "Group":
        return Group(*np.logaddexp(self, other))

    def only(self, where: np.ndarray) -> "Group":
        return Group(*np.where(where, self, -np.inf))

    @property
    def concentration(self) -> Values:
        """1 for one token, and 1 / n for n that are equally likely."""
        return np.exp(self.squares - 2 * self.mass)


def log_sum(logs: np.ndarray) -> Values:
    """log(sum(exp(logs))) along the last axis."""
    best = np.maximum(logs.max(-1), np.finfo(logs.dtype).min)
    return best + np.log(np.exp(logs - best[..., None]).sum(-1))


def capped(probability: Values, nats: Values) -> Values:
    return np.maximum(np.fmin(probability, nats / 4), 0)


@np.errstate(divide="ignore")
def log_odds(probability: Values) -> Values:
    probability = np.minimum(np.maximum(probability, 0), 1)
    return np.log(probability) - np.log1p(-probability)


def greedy_gap(margin: Values) -> Values:
    """The margin in nats to the validator's best token, on the draw gap's scale."""
    return np.tanh(margin / 2) / 2


def tail_gap(low: Values, high: Values, number: Values) -> Values:
    """How far the number lies outside [low, high], or 1 with no interval."""
    outside = np.maximum(np.maximum(low - number, number - high), 0)
    return np.where(np.isnan(low), 1.0, outside)
