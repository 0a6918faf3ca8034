# SPDX-License-Identifier: Apache-2.0
"""Lets SIGINT and SIGTERM stop a run between records, and not in the middle of one."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TypeVar

from vllm_verify.cli.exits import Exit, Interrupted

T = TypeVar("T")

_STATUS = {signal.SIGINT: Exit.INTERRUPTED, signal.SIGTERM: Exit.TERMINATED}
# Wrappers such as `timeout` deliver one signal twice. A later one means "now".
_ECHO_SECONDS = 1.0


class Interrupts:
    """Holds the signals back until `stack` closes, except within `allowed_between`."""

    def __init__(self, stack: ExitStack) -> None:
        self._status: Exit | None = None
        self._echo_ends = 0.0
        self._is_waiting = False
        if threading.current_thread() is not threading.main_thread():
            return  # Signals never reach this one.
        for number in _STATUS:
            if signal.getsignal(number) is not signal.SIG_IGN:
                previous = signal.signal(number, self._receive)
                stack.callback(signal.signal, number, previous)

    def allowed_between(self, items: Iterator[T]) -> Iterator[T]:
        """Raise Interrupted in place of the next item, even if that never comes."""
        while True:
            try:
                self._is_waiting = True
                if self._status:
                    raise Interrupted(self._status)
                item = next(items)
            except StopIteration:
                return
            finally:
                self._is_waiting = False
            yield item

    def _receive(self, number: int, frame: object) -> None:
        now = time.monotonic()
        if now < self._echo_ends:
            return
        is_repeated = self._status is not None
        self._status = _STATUS[signal.Signals(number)]
        self._echo_ends = now + _ECHO_SECONDS
        if self._is_waiting or is_repeated:
            raise Interrupted(self._status)
