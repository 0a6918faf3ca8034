# SPDX-License-Identifier: Apache-2.0
"""Calls a reference: when it allows, and within the day's budget."""

import asyncio
import sys
import time
from functools import partial
from typing import Any, TypeVar

import msgspec

from vllm_verify.client import Cause, Client, Filter, Trouble
from vllm_verify.references.served.budget import Budget
from vllm_verify.verdicts import BadRequest, CheckFailed, Fault, Reason

T = TypeVar("T")

_AT_ONCE = 32
_BUSY_TRIES = 3
_LONGEST_SLEEP = 10
_LONGEST_RETRY_AFTER = 24 * 3600
_MOST_BYTES = 2**25
_REFUSALS = Cause.REFUSED, Cause.NOT_A_VALIDATOR, Cause.UNKNOWN_MODEL, Cause.KEY_REFUSED


class ReferenceFailed(CheckFailed):
    """The reference's own failure, which may pass."""

    is_of_the_request = False
    """Whether another request might be served."""

    def __init__(self, problem: str) -> None:
        super().__init__(Reason.REFERENCE_FAILED, f"The reference {problem}")
        self.problem = problem


class NotServed(ReferenceFailed):
    """So nothing was billed."""


class OverBudget(NotServed):
    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(
            f"has too little of its daily budget of {limit:,} tokens left for "
            f"{tokens:,} more. A new day starts at midnight UTC."
        )


class TimedOut(ReferenceFailed):
    """It may have done the work, and billed it."""


class Unusable(ReferenceFailed):
    """It replied, but not with what was asked for."""

    is_of_the_request = True


class Refused(Unusable):
    def __init__(self, path: str, trouble: Trouble) -> None:
        super().__init__(f"refuses {path}. {trouble}")
        self.cause, self.said = trouble.cause, str(trouble)
        self.is_of_the_request = trouble.cause is Cause.REFUSED

    @property
    def is_for_length(self) -> bool:
        signs = "context length", "context window", "model length", "too long"
        return any(sign in self.said.lower() for sign in signs)

    def of_one_answer(self) -> CheckFailed:
        """Where the reference takes other tokens, so that to wait would not help."""
        if "vocabulary" in self.said:
            return CheckFailed(Reason.MALFORMED_EVIDENCE, self.detail, Fault.UNKNOWN)
        return CheckFailed(Reason.LIMIT_EXCEEDED, self.detail)


class Connection:
    def __init__(self, client: Client, budget: Budget | None = None) -> None:
        self._client, self.budget = client, budget or Budget()
        self._is_replying = False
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
        """A request that fails is not counted, unless it times out at a server that
        replied to the one before it."""
        budget, was_replying = self.budget, self._is_replying
        limit = budget.limit or sys.maxsize
        if tokens > limit:  # To count it, even briefly, would turn others away.
            raise OverBudget(tokens, limit)
        # Counted first, so that calls at the same time cannot overspend together.
        total = await budget.add(tokens)
        try:
            if total > limit:
                raise OverBudget(tokens, limit)
            content = await self._send(path, body, most_bytes, through)
        except ReferenceFailed as failure:
            if is_late := isinstance(failure, TimedOut):
                self._is_replying = False
            if not (is_late and was_replying):
                await budget.add(-tokens)
            raise
        self._is_replying = True
        return content

    async def _send(
        self, path: str, body: Any, most_bytes: int, through: Filter | None = None
    ) -> bytes:
        try:
            data = body and msgspec.json.encode(body)
        except UnicodeEncodeError:
            raise BadRequest("The text is not valid Unicode.") from None
        send = partial(self._client.send, path, data, most_bytes, through=through)
        async with self._in_flight:
            for _ in range(_BUSY_TRIES):
                while (wait := self._not_before - time.monotonic()) > 0:
                    if wait > _LONGEST_SLEEP:
                        raise NotServed(f"is busy, and asks for {wait:.0f} s more.")
                    await asyncio.sleep(wait)
                try:
                    return await send()
                except Trouble as trouble:
                    if trouble.cause is not Cause.BUSY:
                        raise _failure_of(path, trouble) from None
                    # Every call waits, and not this one alone.
                    wait = min(trouble.retry_after or 1, _LONGEST_RETRY_AFTER)
                    self._not_before = max(self._not_before, time.monotonic() + wait)
        raise NotServed("is busy.")


def _failure_of(path: str, trouble: Trouble) -> ReferenceFailed:
    if trouble.cause in _REFUSALS:
        return Refused(path, trouble)
    if trouble.cause is Cause.TIMED_OUT or trouble.status in (408, 504):
        return TimedOut(f"failed. {trouble}")
    kind = NotServed if trouble.cause is Cause.UNREACHABLE else ReferenceFailed
    return kind(f"failed. {trouble}")


def decode(content: bytes | msgspec.Raw, kind: type[T], path: str) -> T:
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Unusable(f"gave a reply to {path} that is unreadable: {error}.") from None
