# SPDX-License-Identifier: Apache-2.0
"""Bounds how many validations run, how many wait, and the bytes that they hold."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from http import HTTPStatus

import vllm.envs as envs
from vllm.entrypoints.openai.validation.metrics import validation_metrics
from vllm.exceptions import GracefulHTTPError
from vllm_verify.wire.document import MAX_BODY_BYTES

WAITING_PER_SLOT = 8
# There is always room for this much, so huge uploads cannot shut out ordinary ones.
SMALL_BODY_BYTES = 4 * 2**20


class ValidatorBusy(GracefulHTTPError):
    def __init__(self) -> None:
        super().__init__(
            "Too many validations are waiting; try again shortly.",
            HTTPStatus.SERVICE_UNAVAILABLE,
        )


class ValidationSlots:
    def __init__(self) -> None:
        size = envs.VLLM_VALIDATION_CONCURRENCY
        self._running = asyncio.Semaphore(size)
        self._room = size * (1 + WAITING_PER_SLOT)
        self._free_bytes = size * MAX_BODY_BYTES

    @contextmanager
    def hold_body(self) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with the size of each part that arrives. An
        upload takes no slot, so one that stalls holds only what it has sent."""
        held = 0

        def take(size: int) -> None:
            nonlocal held
            _refuse_if(size > self._free_bytes and held + size > SMALL_BODY_BYTES)
            held += size
            self._free_bytes -= size

        _refuse_if(self._room == 0)
        try:
            yield take
        finally:
            self._free_bytes += held

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[None]:
        _refuse_if(self._room == 0)
        self._room -= 1
        try:
            async with self._running:
                yield
        finally:
            self._room += 1


def _refuse_if(is_full: bool) -> None:
    if is_full:
        validation_metrics().dropped.labels("busy").inc()
        raise ValidatorBusy
