# SPDX-License-Identifier: Apache-2.0
"""A command's patience with a server that is busy or restarting."""

import argparse
import json
import os
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

import aiohttp
from anyio.from_thread import start_blocking_portal

from vllm_verify.backoff import doubled
from vllm_verify.cli.exits import CommandError
from vllm_verify.client import (
    Cause,
    Client,
    Trouble,
    ValidatorClient,
    check_url,
    new_session,
)
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import Reason
from vllm_verify.wire.routes import Route

_MAY_PASS = Cause.UNREACHABLE, Cause.BUSY, Cause.BROKEN
# A failure may come from one record, so it must not hold up the run for long.
_MAX_BROKEN_TRIES = 3
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 10.0
# A dying server fails for some seconds before it refuses connections. The few tries
# must outlast that.
_BROKEN_DELAY_FACTOR = 20


class NoVerdict(Exception):
    """The server did not judge this record. It may still judge the others."""


OwnJudge = Callable[[aiohttp.ClientSession], Awaitable[ValidatorClient]]
"""Makes what judges in this process, for a command with no --url."""


class Retrying:
    """Safe to share between threads. CommandError means no record can succeed."""

    def __init__(self, args: argparse.Namespace, own: OwnJudge | None = None) -> None:
        self._retry_for, self._was_reached = args.retry_for, False
        with ExitStack() as stack:
            self._loop = loop = stack.enter_context(start_blocking_portal())
            stack.callback(loop.call, loop.stop, True)
            http = loop.call(new_session, True)
            stack.callback(loop.call, http.close)
            if own and args.url is None:
                self._client: ValidatorClient = loop.call(own, http)
            else:
                url, headers = _checked_url(args.url), _authorization(args.api_key)
                self._client = Client(http, url, headers, args.timeout)
            self.address, self.close = self._client.address, stack.pop_all().close

    def validate(self, body: dict[str, Any]) -> ValidationResponse:
        tries, broken_tries, deadline = 0, 0, 0.0
        while True:
            try:
                result = self._loop.call(self._client.validate, body)
                self._was_reached = True
                if result.reason is not Reason.VALIDATOR_ERROR:
                    return result
                # A dying engine gives this result, so it stands only if it lasts.
                trouble = Trouble(Cause.BROKEN, str(result.detail))
            except Trouble as error:
                result, trouble = None, error
            self._was_reached |= trouble.cause is not Cause.UNREACHABLE
            # A server that was reached before, and is not now, may be restarting.
            if not (self._was_reached and trouble.cause in _MAY_PASS):
                raise self._error_of(trouble)

            # From the first trouble, which may come late in a long validation.
            deadline = deadline or time.monotonic() + self._retry_for
            pause = self._pause_after(trouble, tries)
            tries += 1
            broken_tries += trouble.cause is Cause.BROKEN
            is_late = time.monotonic() + pause >= deadline
            if is_late or broken_tries == _MAX_BROKEN_TRIES:
                if result is None:
                    raise self._error_of(trouble)
                return result
            time.sleep(pause)

    def chat(self, request: dict[str, Any]) -> Any:
        """One try, for a figure that a verdict can do without."""
        if not isinstance(self._client, Client):
            raise NoVerdict("Only a server of the fork can replay an answer.")
        try:
            data = json.dumps(request).encode()
            return json.loads(self._loop.call(self._client.send, Route.CHAT, data))
        except (Trouble, ValueError) as error:
            raise NoVerdict(str(error)) from None

    def _pause_after(self, trouble: Trouble, earlier_tries: int) -> float:
        # Jitter keeps the waiting requests from coming back all at once.
        jitter = random.uniform(0.5, 1)
        pause = doubled(_FIRST_DELAY, earlier_tries, _LONGEST_DELAY) * jitter
        pause += trouble.retry_after
        if trouble.cause is not Cause.BROKEN:
            return pause
        longest = min(_LONGEST_DELAY, self._retry_for / _MAX_BROKEN_TRIES)
        return min(pause * _BROKEN_DELAY_FACTOR, longest)

    def _error_of(self, trouble: Trouble) -> Exception:
        match trouble.cause:
            case Cause.UNREACHABLE:
                return CommandError(str(trouble))
            case Cause.BUSY:
                limit = f"{self._retry_for} s (--retry-for)"
                return CommandError(f"{trouble}. It is busy for longer than {limit}.")
            case Cause.KEY_REFUSED:
                advice = "Give it with --api-key or VLLM_API_KEY."
                return CommandError(f"The server refuses the API key. {advice}")
            case Cause.NOT_A_VALIDATOR:
                return CommandError(f"{self.address} does not validate. {trouble}")
            case Cause.TIMED_OUT:
                return NoVerdict(f"{trouble} (--timeout).")
        return NoVerdict(str(trouble))


def _checked_url(address: str) -> str:
    try:
        return check_url(address)
    except ValueError as error:
        raise CommandError(f"--url is not valid: {error}.") from None


def _authorization(api_key: str | None) -> dict[str, str]:
    key = (api_key or os.environ.get("VLLM_API_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise CommandError("The API key must be printable ASCII.")
    return {"Authorization": f"Bearer {key}"} if key else {}
