# SPDX-License-Identifier: Apache-2.0
"""Repeats a failure from memory for a while, since each new try may cost money."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from vllm_verify.backoff import Backoff
from vllm_verify.references.served.connection import ReferenceFailed

FIRST_SECONDS = 1.0
_MOST_KEPT = 100_000


class RecentFailures:
    def __init__(
        self, longest: float, spared: tuple[type[ReferenceFailed], ...] = ()
    ) -> None:
        self._longest, self._spared = longest, spared
        self._failures: dict[Hashable, tuple[Backoff, str]] = {}

    @contextmanager
    def trying(self, key: Hashable = None) -> Iterator[None]:
        """The pause doubles with each failure of the same key."""
        fresh = Backoff(FIRST_SECONDS, self._longest), ""
        backoff, problem = self._failures.get(key, fresh)
        if backoff.seconds_left:
            raise ReferenceFailed(problem)
        try:
            yield
        except self._spared:
            raise
        except ReferenceFailed as failure:
            if not backoff.seconds_left:  # Failures at one time count once.
                backoff.pause()
            self._failures[key] = backoff, failure.problem
            if len(self._failures) > _MOST_KEPT:
                del self._failures[next(iter(self._failures))]
            raise
        self._failures.pop(key, None)
