# SPDX-License-Identifier: Apache-2.0
"""Finds which added fields a provider takes, with one try in each request."""

import time
from collections.abc import Set

from vllm_audit.gateway.added_fields import AddedField

FIRST_PAUSE_REQUESTS = 16
_LONGEST_PAUSE_REQUESTS = 4096
_LONGEST_PAUSE_SECONDS = 3600


class _Pause:
    """Before a refused field is tried again. Each is longer than the last."""

    def __init__(self) -> None:
        self._start(FIRST_PAUSE_REQUESTS)

    def _start(self, requests: int) -> None:
        self._length = self._left = requests
        self._latest = time.monotonic() + _LONGEST_PAUSE_SECONDS

    def allows_a_try(self) -> bool:
        self._left -= 1
        if self._left >= 0 and time.monotonic() < self._latest:
            return False
        self._start(min(4 * self._length, _LONGEST_PAUSE_REQUESTS))
        return True


class Acceptance:
    """All is asked for until two requests in a row are refused. From then on, each
    has what is known to be taken, and at most one field that is not."""

    def __init__(self) -> None:
        self._taken: set[AddedField] = set()
        self._pauses: dict[AddedField, _Pause] = {}
        self._is_searching = self._is_in_doubt = False

    def choose(
        self, wanted: Set[AddedField], required: Set[AddedField]
    ) -> Set[AddedField]:
        if not self._is_searching:
            return wanted
        known = wanted & (self._taken | required)
        for field in AddedField:
            if field in wanted and field not in known:
                pause = self._pauses.get(field)
                if pause is None or pause.allows_a_try():
                    return known | {field}
        return known

    def is_sure_of(self, added: Set[AddedField]) -> bool:
        return not self._is_in_doubt and added <= self._taken

    def note_taken(self, added: Set[AddedField]) -> None:
        self._taken |= added
        self._is_in_doubt = False

    def note_refused(self, added: Set[AddedField]) -> None:
        if self._is_searching and (new := added - self._taken):
            if len(new) == 1:  # Any other was sent before the search began.
                self._pauses.setdefault(min(new), _Pause())
        elif self._is_in_doubt:
            self._taken, self._pauses = set(), {}
            self._is_searching, self._is_in_doubt = True, False
        else:
            self._is_in_doubt = True
