# SPDX-License-Identifier: Apache-2.0
"""Bounds how many validations run, and how many wait."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

import vllm.envs as envs
from vllm.entrypoints.openai.validation.metrics import validation_metrics
from vllm.exceptions import GracefulHTTPError

WAITING_PER_SLOT = 8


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

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[None]:
        if self._room == 0:
            validation_metrics().dropped.labels("busy").inc()
            raise ValidatorBusy
        self._room -= 1
        try:
            async with self._running:
                yield
        finally:
            self._room += 1
