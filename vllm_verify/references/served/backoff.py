# SPDX-License-Identifier: Apache-2.0
"""Repeats a failure from memory for a while, since each new try may cost money."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from vllm_verify.backoff import Backoff
from vllm_verify.references.served.budget import DAY_SECONDS
from vllm_verify.references.served.connection import ReferenceFailed

FIRST_SECONDS = 1.0
_MOST_KEPT, _MOST_TRIES = 100_000, 3
GIVEN_UP = f"has failed on this answer {_MOST_TRIES} times, and is not sent it again."


class RecentFailures:
    def __init__(
        self, longest: float, spared: tuple[type[ReferenceFailed], ...] = ()
    ) -> None:
        self._longest, self._spared = longest, spared
        self._failures: dict[Hashable, tuple[Backoff, str]] = {}

    @contextmanager
    def trying(self, key: Hashable = None) -> Iterator[None]:
        """The pause doubles with each failure of the same key.

        A key stands for one answer, which is given up after a few failures. So the
        caller must see the reference work between them, or an outage would count."""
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
            if key is not None and backoff.pauses >= _MOST_TRIES:
                backoff.wait_at_least(DAY_SECONDS)
                failure = ReferenceFailed(f"{GIVEN_UP} Last time it {failure.problem}")
            self._failures[key] = backoff, failure.problem
            if len(self._failures) > _MOST_KEPT:
                del self._failures[next(iter(self._failures))]
            raise failure from None
        self._failures.pop(key, None)
