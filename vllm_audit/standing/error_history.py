# SPDX-License-Identifier: Apache-2.0
"""One model's error over time, for the page. It decides nothing."""

from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from vllm_verify.evidence.error_meter import HALF_LIFE_TOKENS, Estimate

_MOST_POINTS, _RECENT_POINTS = 48, 3


class Point(NamedTuple):
    time: float
    estimate: float
    low: float
    high: float


class ErrorHistory(BaseModel):
    model: str = ""
    """The validators' name for it, which its peers share."""
    history: list[Point] = []
    tokens_since_point: int = 0

    def add(self, error: Estimate | None, tokens: int, given_at: float) -> None:
        self.tokens_since_point += tokens
        if error is None or self.tokens_since_point < HALF_LIFE_TOKENS:
            return
        self.tokens_since_point = 0
        self.history = sorted([*self.history, Point(given_at, *error)])
        if len(self.history) > _MOST_POINTS:
            times = np.array([each.time for each in self.history[:-_RECENT_POINTS]])
            del self.history[1 + int((times[2:] - times[:-2]).argmin())]
