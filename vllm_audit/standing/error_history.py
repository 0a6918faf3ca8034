# SPDX-License-Identifier: Apache-2.0
"""One model's error against the reference: lately, over time, and beside its peers'.

It shows a substitute that nobody has listed. Hardware differs too, so it is no proof.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

from vllm_verify.evidence.error_size import Estimate, estimate_of

HALF_LIFE_TOKENS = 2000
_MOST_POINTS, _RECENT_POINTS = 48, 3
_BASELINE_SECONDS = 7 * 86400
# By how much two intervals must lie apart.
_FAR_FACTOR, _FAR_NATS = 1.25, 0.1

Oddity = Literal["peers", "change"]


class Point(NamedTuple):
    time: float
    estimate: float
    low: float
    high: float


class ErrorHistory(BaseModel):
    model: str = ""
    """The validators' name for it, which its peers share."""
    log_likelihoods: dict[str, list[float]] = {}
    current: Estimate | None = None
    history: list[Point] = []
    tokens_since_point: int = 0
    peers: Estimate | None = None
    """The median of the other providers of the model."""

    def add(
        self, found: Mapping[str, np.ndarray], tokens: int, given_at: float
    ) -> None:
        kept = 0.5 ** (tokens / HALF_LIFE_TOKENS)
        estimates: list[Estimate] = []
        for source in {*found, *self.log_likelihoods}:
            total = kept * np.array(self.log_likelihoods.get(source, 0))
            total = total + found.get(source, 0)
            self.log_likelihoods[source] = (total - total.max()).round(3).tolist()
            estimates += filter(None, [estimate_of(total)])
        # Forged logprobs cannot hide what the draws show.
        self.current = max(estimates, key=lambda e: (e.low, -e.high), default=None)
        self.tokens_since_point += tokens
        if self.current and self.tokens_since_point >= HALF_LIFE_TOKENS:
            self._add_point(Point(given_at, *self.current))

    def _add_point(self, point: Point) -> None:
        self.tokens_since_point = 0
        self.history = sorted([*self.history, point])
        if len(self.history) > _MOST_POINTS:
            times = np.array([each.time for each in self.history[:-_RECENT_POINTS]])
            del self.history[1 + int((times[2:] - times[:-2]).argmin())]

    @property
    def baseline(self) -> Estimate | None:
        """Of the last week, but for what `current` still has in it."""
        earlier = self.history[:-1]
        since = time.time() - _BASELINE_SECONDS
        week = [each for each in earlier if each.time >= since]
        return median_of([e[1:] for e in max(week, earlier[-_RECENT_POINTS:], key=len)])

    @property
    def oddity(self) -> Oddity | None:
        if self.current is None:
            return None
        if self.peers and _is_far_above(self.current, self.peers):
            return "peers"
        baseline = self.baseline or self.current
        pairs = (self.current, baseline), (baseline, self.current)
        return "change" if any(_is_far_above(*pair) for pair in pairs) else None

    def as_json(self) -> dict[str, Any]:
        return {
            "error_nats": self.current and self.current._asdict(),
            "peers_error_nats": self.peers and self.peers._asdict(),
            "error_history": [point._asdict() for point in self.history],
        }


def median_of(estimates: Sequence[Sequence[float]]) -> Estimate | None:
    if not estimates:
        return None
    return Estimate(*np.median(estimates, 0).round(3).tolist())


def _is_far_above(one: Estimate, other: Estimate) -> bool:
    return one.low > max(_FAR_FACTOR * other.high, other.high + _FAR_NATS)
