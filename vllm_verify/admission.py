# SPDX-License-Identifier: Apache-2.0
"""How much any validating server takes in, and how it refuses the rest."""

import asyncio
import io
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import NamedTuple

from vllm_verify.verdicts import BadRequest, UnknownModel
from vllm_verify.wire.document import MAX_BODY_BYTES, BodyMeter, OverLimit, check_limit

WAITING_PER_SLOT = 8
# There is always room for this much, so huge uploads cannot shut out ordinary ones.
SMALL_BODY_BYTES = 4 * 2**20
UPLOAD_TIMEOUT_SECONDS = 300
_MAX_ERROR_LENGTH = 2000


class ValidatorBusy(BadRequest):
    def __init__(self) -> None:
        super().__init__("Too many validations are waiting; try again shortly.")


class UploadTimedOut(BadRequest):
    def __init__(self) -> None:
        super().__init__(
            f"The body did not arrive within {UPLOAD_TIMEOUT_SECONDS} seconds."
        )


_STATUSES: dict[type, HTTPStatus] = {
    ValidatorBusy: HTTPStatus.SERVICE_UNAVAILABLE,
    UploadTimedOut: HTTPStatus.REQUEST_TIMEOUT,
    OverLimit: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    UnknownModel: HTTPStatus.NOT_FOUND,
}


class Slots:
    """Bounds how many validations run, how many wait, and the bytes that they hold."""

    def __init__(
        self, size: int, count_busy: Callable[[], None] = lambda: None
    ) -> None:
        self._running, self._count_busy = asyncio.Semaphore(size), count_busy
        self._room = size * (1 + WAITING_PER_SLOT)
        self._free_bytes = size * MAX_BODY_BYTES

    @asynccontextmanager
    async def hold_body(
        self, parts: AsyncIterable[bytes], declared: int
    ) -> AsyncIterator[bytes]:
        """An upload takes no slot, so one that stalls holds only what it has sent."""
        check_limit(declared, MAX_BODY_BYTES, "bytes")
        self._refuse_if(self._room == 0)
        body = io.BytesIO()  # Unlike a join, it never holds the body twice.
        try:
            await self._read_into(body, parts)
            yield body.getvalue()
        finally:
            self._free_bytes += body.tell()

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[None]:
        self._refuse_if(self._room == 0)
        self._room -= 1
        try:
            async with self._running:
                yield
        finally:
            self._room += 1

    async def _read_into(self, body: io.BytesIO, parts: AsyncIterable[bytes]) -> None:
        meter = BodyMeter()
        try:
            async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
                async for part in parts:
                    meter.add(part)
                    is_large = body.tell() + len(part) > SMALL_BODY_BYTES
                    self._refuse_if(is_large and len(part) > self._free_bytes)
                    self._free_bytes -= body.write(part)
        except TimeoutError:
            raise UploadTimedOut from None

    def _refuse_if(self, is_full: bool) -> None:
        if is_full:
            self._count_busy()
            raise ValidatorBusy


class Refusal(NamedTuple):
    message: str
    kind: str
    status: HTTPStatus
    headers: dict[str, str] | None


def refusal(error: Exception, status: HTTPStatus | None = None) -> Refusal:
    status = status or _STATUSES.get(type(error), HTTPStatus.BAD_REQUEST)
    # The message may quote the caller's text, which may not be valid Unicode.
    message = str(error)[:_MAX_ERROR_LENGTH].encode(errors="replace").decode()
    kind = "BadRequestError" if status == HTTPStatus.BAD_REQUEST else status.phrase
    headers = {"Retry-After": "1"} if isinstance(error, ValidatorBusy) else None
    return Refusal(message, kind, status, headers)
