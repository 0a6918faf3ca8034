# SPDX-License-Identifier: Apache-2.0
"""Calls a reference: when it allows, and within the day's budget."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import msgspec

from vllm_verify.client import Cause, Client, Filter, Trouble, retry
from vllm_verify.verdicts import BadRequest, CheckFailed, Fault, Reason

T = TypeVar("T")
Count = Callable[[int], Awaitable[int]]
"""Adds tokens to those that were sent today, and returns the sum."""

_AT_ONCE = 32
_BUSY_TRIES = 3
_LONGEST_SLEEP = 10
_LONGEST_RETRY_AFTER = 24 * 3600
_MOST_BYTES = 2**25
_REFUSALS = Cause.REFUSED, Cause.NOT_A_VALIDATOR, Cause.UNKNOWN_MODEL, Cause.KEY_REFUSED


class ReferenceFailed(CheckFailed):
    """The reference's own failure, which may pass."""

    def __init__(self, problem: str) -> None:
        super().__init__(Reason.REFERENCE_FAILED, f"The reference {problem}")
        self.problem = problem


class NotServed(ReferenceFailed):
    """So nothing was billed."""


class Unusable(ReferenceFailed):
    """It replied, but not with what was asked for."""


class Refused(Unusable):
    def __init__(self, path: str, trouble: Trouble) -> None:
        super().__init__(f"refuses {path}. {trouble}")
        self.cause, self.said = trouble.cause, str(trouble)

    @property
    def is_for_length(self) -> bool:
        signs = "context length", "context window", "model length", "too long"
        return any(sign in self.said.lower() for sign in signs)

    def of_one_answer(self) -> CheckFailed:
        """Where the reference takes other tokens, so that to wait would not help."""
        if "vocabulary" in self.said:
            return CheckFailed(Reason.MALFORMED_EVIDENCE, self.detail, Fault.UNKNOWN)
        return CheckFailed(Reason.LIMIT_EXCEEDED, self.detail)


class DayCount:
    """A Count that lasts as long as the process. Days are those of UTC."""

    def __init__(self) -> None:
        self._day, self._tokens = 0.0, 0

    async def __call__(self, tokens: int) -> int:
        if (today := time.time() // 86400) != self._day:
            self._day, self._tokens = today, 0
        self._tokens += tokens
        return self._tokens


class Connection:
    def __init__(
        self, client: Client, budget: int | None = None, count: Count | None = None
    ) -> None:
        self._client, self._budget, self._count = client, budget, count or DayCount()
        self._not_before, self._in_flight = 0.0, asyncio.Semaphore(_AT_ONCE)
        self.address = client.address

    async def call(self, path: str, body: Any, kind: type[T]) -> T:
        """For the routes that cost nothing. With no body, it is a GET."""
        return decode(await self._send(path, body, _MOST_BYTES), kind, path)

    async def buy(
        self,
        path: str,
        body: Any,
        tokens: int,
        most_bytes: int,
        through: Filter | None = None,
    ) -> bytes:
        # Counted first, so that calls at the same time cannot overspend together.
        total = await self._count(tokens)
        if self._budget is not None and total > self._budget:
            await self._count(-tokens)
            raise NotServed(
                f"has been sent {total - tokens:,} tokens today (UTC), and {tokens:,} "
                f"more would pass its daily budget of {self._budget:,}."
            )
        try:
            return await self._send(path, body, most_bytes, through)
        except (Refused, NotServed):
            await self._count(-tokens)
            raise

    async def _send(
        self, path: str, body: Any, most_bytes: int, through: Filter | None = None
    ) -> bytes:
        try:
            data = body and msgspec.json.encode(body)
        except UnicodeEncodeError:
            raise BadRequest("The text is not valid Unicode.") from None

        async def send_when_allowed() -> bytes:
            while (wait := self._not_before - time.monotonic()) > 0:
                if wait > _LONGEST_SLEEP:
                    raise NotServed(f"is busy, and asks for {wait:.0f} s more.")
                await asyncio.sleep(wait)
            return await self._client.send(path, data, most_bytes, through=through)

        async with self._in_flight:
            return await retry(send_when_allowed, partial(self._pause_after, path))

    def _pause_after(self, path: str, trouble: Trouble, tries: int) -> float:
        if trouble.cause in _REFUSALS:
            raise Refused(path, trouble) from None
        if trouble.cause is not Cause.BUSY:
            kind = NotServed if trouble.cause is Cause.UNREACHABLE else ReferenceFailed
            raise kind(f"failed. {trouble}") from None
        wait = min(trouble.retry_after or 1, _LONGEST_RETRY_AFTER)
        self._not_before = max(self._not_before, time.monotonic() + wait)
        if tries == _BUSY_TRIES:
            raise NotServed("is busy.") from None
        return 0  # Every call waits for `_not_before`, and not this one alone.


def decode(content: bytes | msgspec.Raw, kind: type[T], path: str) -> T:
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Unusable(f"gave a reply to {path} that is unreadable: {error}.") from None
