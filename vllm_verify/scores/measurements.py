# SPDX-License-Identifier: Apache-2.0
"""What the real model says about each position of an answer with no artifact."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True)
class Filters:
    """What cuts a distribution, and the temperature at which it does."""

    temperature: float
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0

    @classmethod
    def of(cls, rule: Any) -> "Filters":
        """From anything with these four attributes, such as the contract's DrawRule."""
        top_p, min_p = float(rule.top_p or 1), float(rule.min_p or 0)
        return cls(float(rule.temperature), top_p, max(rule.top_k or 0, 0), min_p)


class DrawAssumption(NamedTuple):
    """One assumption about how a bare answer was drawn."""

    filters: Filters
    temperature: float
    is_seeded: bool = False
    """By stock vLLM's noise. Otherwise by any exact sampler."""
    exempts_seen: bool = False
    """Unknown penalties may have moved every token that has come before."""

    @property
    def has_winner(self) -> bool:
        """Whether the logits fix the token."""
        return self.is_seeded or self.temperature == 0


class TokenErrors(NamedTuple):
    """[n] each, in nats: where the reported token stands under one DrawAssumption."""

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
    token_errors: tuple[TokenErrors, ...]
    """One for each DrawAssumption."""
    listed: np.ndarray
    listed_raw: np.ndarray
    """[n, width] After penalties and bias, and before."""

    @classmethod
    def unpack(cls, packed: np.ndarray, num_views: int) -> "BareMeasurements":
        edges = np.cumsum((1, NUM_BEST, len(TokenErrors._fields) * num_views))
        token, best, views, listed = np.split(packed, edges, 1)
        token_errors = (TokenErrors(*view.T) for view in np.split(views, num_views, 1))
        return cls(
            token[:, 0], best, tuple(token_errors), listed[:, ::2], listed[:, 1::2]
        )
