# SPDX-License-Identifier: Apache-2.0
"""Pauses that double, for whatever is tried again."""

import time
from dataclasses import dataclass


def doubled(first: float, times: int, longest: float) -> float:
    return min(first * 2 ** min(times, 32), longest)


@dataclass
class Backoff:
    """Says when the next try is due. Each pause is twice the last."""

    first: float
    longest: float
    pauses: int = 0
    due_at: float = 0

    @property
    def seconds_left(self) -> float:
        return max(self.due_at - time.monotonic(), 0)

    def pause(self) -> None:
        self.wait_at_least(doubled(self.first, self.pauses, self.longest))
        self.pauses += 1

    def wait_at_least(self, seconds: float) -> None:
        self.due_at = max(self.due_at, time.monotonic() + seconds)
