# SPDX-License-Identifier: Apache-2.0
"""Repeats a failure from memory for a while, since each new try may cost money."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from vllm_verify.references.served.connection import ReferenceFailed

FIRST_SECONDS = 1.0
_MOST_KEPT = 100_000


class Backoff:
    def __init__(
        self, longest: float, spared: tuple[type[ReferenceFailed], ...] = ()
    ) -> None:
        self._longest, self._spared = longest, spared
        self._failures: dict[Hashable, tuple[float, float, str]] = {}

    @contextmanager
    def trying(self, key: Hashable = None) -> Iterator[None]:
        """The pause doubles with each failure of the same key."""
        pause, until, problem = self._failures.get(key, (FIRST_SECONDS / 2, 0, ""))
        if time.monotonic() < until:
            raise ReferenceFailed(problem)
        try:
            yield
        except self._spared:
            raise
        except ReferenceFailed as failure:
            pause = min(2 * pause, self._longest)
            self._failures[key] = pause, time.monotonic() + pause, failure.problem
            if len(self._failures) > _MOST_KEPT:
                del self._failures[next(iter(self._failures))]
            raise
        self._failures.pop(key, None)
