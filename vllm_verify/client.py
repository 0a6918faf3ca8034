# SPDX-License-Identifier: Apache-2.0
"""Asks a validator for verdicts: the one client, for commands and the auditor."""

import asyncio
import io
import itertools
import json
import math
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from enum import StrEnum, auto
from typing import Any, Protocol, TypeVar

import aiohttp
from pydantic import ValidationError
from yarl import URL

from vllm_verify.policies.chosen import as_choice
from vllm_verify.policies.policy import Policy
from vllm_verify.result import ValidationResponse
from vllm_verify.wire.encoding import encode_body
from vllm_verify.wire.routes import Route

T = TypeVar("T")
Filter = Callable[[AsyncIterator[bytes]], AsyncIterator[bytes]]
"""It sees a reply's bytes as they arrive, and gives those to keep."""
_CONNECT_SECONDS = 10
# How a base URL ends: /v1, /v4, or DeepInfra's /v1/openai.
_VERSIONED = re.compile(r"/v\d+(alpha|beta)?\d*(/openai)?$")


class Cause(StrEnum):
    UNREACHABLE = auto()
    BUSY = auto()
    KEY_REFUSED = auto()
    NOT_A_VALIDATOR = auto()
    TIMED_OUT = auto()
    BROKEN = auto()
    UNKNOWN_MODEL = auto()
    REFUSED = auto()


_CAUSES = {
    **dict.fromkeys((429, 503), Cause.BUSY),
    **dict.fromkeys((401, 403), Cause.KEY_REFUSED),
    **dict.fromkeys((408, 500, 502, 504), Cause.BROKEN),
    **dict.fromkeys((400, 413, 422), Cause.REFUSED),
}


class Trouble(Exception):
    """Why a server gave no answer. The message has no key in it."""

    def __init__(
        self, cause: Cause, message: str, retry_after: float = 0, status: int = 0
    ) -> None:
        super().__init__(message)
        self.cause, self.retry_after, self.status = cause, retry_after, status


class ValidatorClient(Protocol):
    """A Client, or what judges in this process in its place."""

    address: str
    """It is stored and shown, so it holds no secret."""

    async def validate(
        self, body: dict[str, Any], route: Route | None = None
    ) -> ValidationResponse:
        """Or it raises Trouble."""

    async def profile(self) -> str | None: ...


async def retry(
    call: Callable[[], Awaitable[T]], pause_after: Callable[[Trouble, int], float]
) -> T:
    """`pause_after` gets each Trouble and the tries so far. It raises to give up."""
    tries = itertools.count(1)
    while True:
        try:
            return await call()
        except Trouble as trouble:
            pause = pause_after(trouble, next(tries))
        await asyncio.sleep(pause)


def new_session(trust_env: bool = False) -> aiohttp.ClientSession:
    """It shares no cookie between apps, and by default takes no proxy from the
    environment."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=trust_env,
    )


def check_url(text: str) -> str:
    url = URL(text)
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("it must start with http:// or https:// and a host")
    return text


class Client:
    def __init__(
        self,
        http: aiohttp.ClientSession,
        url: str,
        headers: Mapping[str, str],
        timeout: float = 900,
    ) -> None:
        """`url` is the server's root, its base URL, or a whole route."""
        self._http, self._url, self._timeout = http, URL(url), timeout
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {} if self._url.user else headers
        keys = [value.removeprefix("Bearer ") for value in headers.values()]
        self._secrets = [*keys, *self._url.query.values(), self._url.password or ""]
        self._root = self._url.path.rstrip("/").removesuffix("/validate")
        for route in Route:
            self._root = self._root.removesuffix(route.removeprefix("/v1"))
        self._v1 = self._root if _VERSIONED.search(self._root) else f"{self._root}/v1"
        self._root = self._root.removesuffix("/v1")
        self.address = str(self._url.with_user(None).with_path(self._root))

    async def validate(
        self, body: dict[str, Any], route: Route | None = None
    ) -> ValidationResponse:
        path = f"{route or Route.of(body['request'], body.get('response'))}/validate"
        if isinstance(policy := body.get("policy"), Policy):
            body = body | {"policy": as_choice(policy)}
        content = await self.send(path, await asyncio.to_thread(encode_body, body))
        try:
            result = ValidationResponse.model_validate_json(content)
        except ValidationError:
            result = ValidationResponse()
        # Every field has a default, so any JSON object would pass for a result.
        given = result.model_fields_set
        reports = (each.distance for each in (result, *(result.choices or ())))
        if "verdict" in given and given & {"object", "distance"}:  # noqa: SIM102
            if all(math.isfinite(each.log10_evidence) for each in reports if each):
                return result
        raise Trouble(
            Cause.NOT_A_VALIDATOR,
            f"The reply from {self.address} is not a validation result "
            "that this version can read.",
        )

    async def profile(self) -> str | None:
        """Its hash, if the server runs the fork."""
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                content = await self.send("/v1/validation/profile", most_bytes=2**20)
            return str(json.loads(content)["sha256"])
        except (Trouble, TimeoutError, ValueError, LookupError, TypeError):
            return None

    async def send(
        self,
        path: str,
        data: bytes | None = None,
        most_bytes: float = math.inf,
        on_progress: Callable[[int], None] | None = None,
        through: Filter | None = None,
    ) -> bytes:
        """POST `data`, or else GET. Any status but 200 raises Trouble."""
        timeout = aiohttp.ClientTimeout(self._timeout, sock_connect=_CONNECT_SECONDS)
        is_of_v1 = path.startswith("/v1/")
        path = self._v1 + path.removeprefix("/v1") if is_of_v1 else self._root + path
        try:
            async with self._http.request(
                "POST" if data else "GET",
                self._url.with_path(path, keep_query=True),
                data=data and io.BytesIO(data),
                headers=self._headers,
                timeout=timeout,
                allow_redirects=False,
            ) as reply:
                content = await read_body(reply, most_bytes, on_progress, through)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            problem = getattr(error, "os_error", "it does not answer")
            message = f"Cannot reach {self.address}: {problem}."
            raise Trouble(Cause.UNREACHABLE, message) from None
        except TimeoutError:
            message = f"The server gave no answer in {self._timeout:g} s"
            raise Trouble(Cause.TIMED_OUT, message) from None
        except aiohttp.ClientError as error:
            message = f"The connection to the server broke: {type(error).__name__}"
            raise Trouble(Cause.BROKEN, message) from None
        if reply.status != 200:
            raise _refusal(reply, content, self._secrets)
        return content


async def read_body(
    reply: aiohttp.ClientResponse,
    most_bytes: float,
    on_progress: Callable[[int], None] | None = None,
    through: Filter | None = None,
) -> bytes:
    """It stops once it has that many. `on_progress` gets the bytes so far."""
    content, chunks = io.BytesIO(), reply.content.iter_any()
    async for chunk in through(chunks) if through else chunks:
        content.write(chunk)
        if on_progress:
            on_progress(content.tell())
        if content.tell() >= most_bytes:
            break
    return content.getvalue()


def retry_after(headers: Mapping[str, str]) -> float:
    value = headers.get("Retry-After", "0")
    try:
        return max(0.0, float(value))
    except ValueError:
        try:
            date = parsedate_to_datetime(value)
        except (ValueError, OverflowError):
            return 0.0
    # The asctime form names no zone, but every HTTP date is in UTC.
    return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())


def _refusal(
    reply: aiohttp.ClientResponse, content: bytes, secrets: list[str]
) -> Trouble:
    try:
        error = json.loads(content)
        said = str(error.get("error", error)["message"])  # SGLang has no wrapper.
    except (ValueError, LookupError, TypeError, AttributeError):
        said = str(reply.reason)
    for secret in secrets:  # A short one would also mask words and numbers.
        said = said.replace(secret, "***") if len(secret) >= 8 else said
    cause = _CAUSES.get(reply.status, Cause.NOT_A_VALIDATOR)
    if reply.status == 404 and said != reply.reason:  # Else the route is missing.
        cause = Cause.UNKNOWN_MODEL
    message = f"The server answered {reply.status}: {said[:500]}"
    return Trouble(cause, message, retry_after(reply.headers), reply.status)
