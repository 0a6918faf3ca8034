# SPDX-License-Identifier: Apache-2.0
"""Asks a server for verdicts, and waits for it while it is busy."""

import argparse
import json
import math
import os
import random
import threading
import time
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
import pydantic

from vllm.entrypoints.cli.validate.encoding import encode_body
from vllm.entrypoints.cli.validate.exits import CommandError
from vllm.validation.result import ValidationResponse
from vllm.validation.verdicts import Reason
from vllm.validation.wire.routes import Route

ROUTE = f"{Route.CHAT}/validate"

_BUSY = (429, 503)
# These may come from one record, so they must not hold up the run for long.
_BROKEN = (408, 500, 502, 504)
_MAX_BROKEN_TRIES = 3
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 10.0
# A dying server fails for some seconds before it refuses connections. The few tries
# must outlast that.
_BROKEN_DELAY_FACTOR = 20


class NoVerdict(Exception):
    """The server did not judge this record. It may still judge the others."""


class Client:
    """Safe to share between threads. CommandError means no record can succeed."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._url = _endpoint(args.url)
        self.address = str(self._url.copy_with(userinfo=b"", query=None))
        self._timeout, self._retry_for = args.timeout, args.retry_for
        self._was_reached = False
        self._closed = threading.Event()
        self._http = httpx.Client(
            headers={
                "Content-Type": "application/json",
                **_authorization(args.api_key),
            },
            timeout=httpx.Timeout(args.timeout, connect=min(args.timeout, 10)),
            limits=httpx.Limits(max_connections=None),
        )

    def close(self) -> None:
        self._closed.set()
        self._http.close()

    def validate(self, body: dict[str, Any]) -> ValidationResponse:
        content = encode_body(body)
        url = self._url_of(f"{Route.of(body['request'])}/validate")
        deadline = None
        delay, broken_tries = _FIRST_DELAY, 0
        while True:
            outcome, asked_delay = self._try(url, content)
            if (
                isinstance(outcome, ValidationResponse)
                and outcome.reason is not Reason.VALIDATOR_ERROR
            ):
                return outcome
            # From the first trouble, which may come late in a long validation.
            deadline = deadline or time.monotonic() + self._retry_for
            # Jitter keeps the waiting requests from coming back all at once.
            pause = asked_delay + delay * random.uniform(0.5, 1)
            if not isinstance(outcome, CommandError):
                broken_tries += 1
                longest = min(_LONGEST_DELAY, self._retry_for / _MAX_BROKEN_TRIES)
                pause = min(pause * _BROKEN_DELAY_FACTOR, longest)
            if (
                broken_tries == _MAX_BROKEN_TRIES
                or time.monotonic() + pause >= deadline
                or self._closed.wait(pause)
            ):
                if isinstance(outcome, ValidationResponse):
                    return outcome
                raise outcome
            delay = min(2 * delay, _LONGEST_DELAY)

    def chat(self, request: dict[str, Any]) -> Any:
        """One try, for a figure that a verdict can do without."""
        try:
            reply = self._http.post(
                self._url_of(Route.CHAT), content=json.dumps(request)
            )
            if reply.status_code == 200:
                return reply.json()
        except (httpx.RequestError, ValueError) as error:
            raise NoVerdict(f"The server gave no answer: {error}") from None
        raise NoVerdict(_refusal(reply))

    def _url_of(self, path: str) -> httpx.URL:
        return self._url.copy_with(path=self._url.path.removesuffix(ROUTE) + path)

    def _try(
        self, url: httpx.URL, content: bytes
    ) -> tuple[ValidationResponse | NoVerdict | CommandError, float]:
        """The outcome and the delay asked for. Trouble that cannot pass is raised."""
        try:
            reply = self._http.post(url, content=content)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            trouble = CommandError(f"Cannot reach {self.address}: {error}.")
            if not self._was_reached:  # A wrong address, not a restart.
                raise trouble from None
            return trouble, 0
        except httpx.TimeoutException:
            raise NoVerdict(
                f"The server gave no verdict in {self._timeout:g} s (--timeout)."
            ) from None
        except httpx.RequestError as error:
            self._was_reached = True
            return NoVerdict(f"The connection to the server broke: {error}"), 0
        self._was_reached = True
        if reply.status_code in _BUSY:
            trouble = CommandError(
                f"The server is busy ({reply.status_code}) for longer than "
                f"{self._retry_for} s (--retry-for)."
            )
            return trouble, _retry_after(reply)
        if reply.status_code in _BROKEN:
            return NoVerdict(_refusal(reply)), 0
        return self._read(reply), 0

    def _read(self, reply: httpx.Response) -> ValidationResponse:
        status = reply.status_code
        if status == 200:
            return self._read_verdict(reply)
        if status in (401, 403):
            raise CommandError(
                f"The server refuses the API key ({status}). "
                "Give it with --api-key or VLLM_API_KEY."
            )
        # A 404 with a message of its own is about the record's model.
        no_route = status == 404 and _message(reply) == reply.reason_phrase
        if no_route or status not in (400, 404, 413, 422):
            raise CommandError(f"{self.address} does not validate. {_refusal(reply)}")
        raise NoVerdict(_refusal(reply))

    def _read_verdict(self, reply: httpx.Response) -> ValidationResponse:
        try:
            result = ValidationResponse.model_validate_json(reply.content)
        except pydantic.ValidationError:
            result = ValidationResponse()
        # Every field has a default, so any JSON object would pass for a result.
        if not {"object", "verdict"} <= result.model_fields_set or (
            not all(
                math.isfinite(each.distance.log10_evidence)
                for each in (result, *(result.choices or ()))
                if each.distance
            )
        ):
            raise CommandError(
                f"The reply from {self.address} is not a validation result "
                "that this version can read."
            )
        return result


def _endpoint(address: str) -> httpx.URL:
    """Take the server's root, its `/v1`, or the whole route."""
    try:
        url = httpx.URL(address)
    except httpx.InvalidURL as error:
        raise CommandError(f"--url is not valid: {error}.") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise CommandError("--url must start with http:// or https:// and a host.")
    root = url.path.rstrip("/").removesuffix("/validate")
    for suffix in *Route, "/v1":
        root = root.removesuffix(suffix)
    return url.copy_with(path=root + ROUTE)


def _authorization(api_key: str | None) -> dict[str, str]:
    key = (api_key or os.environ.get("VLLM_API_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise CommandError("The API key must be printable ASCII.")
    return {"Authorization": f"Bearer {key}"} if key else {}


def _retry_after(reply: httpx.Response) -> float:
    value = reply.headers.get("Retry-After", "0")
    try:
        return max(0.0, float(value))
    except ValueError:
        try:
            date = parsedate_to_datetime(value)
        except (ValueError, OverflowError):
            return 0.0
    # The asctime form names no zone, but every HTTP date is in UTC.
    return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())


def _message(reply: httpx.Response) -> str:
    try:
        return str(reply.json()["error"]["message"])[:500]
    except (ValueError, LookupError, TypeError):
        return reply.reason_phrase


def _refusal(reply: httpx.Response) -> str:
    return f"The server answered {reply.status_code}: {_message(reply)}"
