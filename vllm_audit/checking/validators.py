# SPDX-License-Identifier: Apache-2.0
"""Asks the configured validators, in turn, until one gives a verdict."""

import asyncio
import io
import json
from collections import deque
from collections.abc import Sequence

import aiohttp
from pydantic import ValidationError

from vllm_audit.config import Endpoint
from vllm_audit.sample import Sample
from vllm_audit.verdicts.result import Result

_TIMEOUT = aiohttp.ClientTimeout(total=900, sock_connect=5)
_SHORT_TIMEOUT = aiohttp.ClientTimeout(total=10)
_REFUSALS = 400, 413, 422


class Unavailable(Exception):
    """No answer would get a verdict now."""


class Failed(Exception):
    """This answer got none, but may another time."""


class Refused(Exception):
    """This answer never will. The message is the name of a counter."""


class Validators:
    def __init__(
        self, http: aiohttp.ClientSession, endpoints: Sequence[Endpoint]
    ) -> None:
        self._http = http
        self._roots = deque(
            (e.url.removesuffix("/v1"), e.authorization) for e in endpoints
        )

    async def validate(self, sample: Sample) -> Result:
        body = await asyncio.to_thread(
            json.dumps, sample.body() | {"per_position": True}
        )
        self._roots.rotate()
        troubles: list[Exception] = []
        excuses: list[Result] = []
        for root, headers in list(self._roots):
            try:
                result = await self._ask(
                    f"{root}/v1/{sample.route}/validate", headers, body
                )
            except (Unavailable, Failed, Refused) as trouble:
                troubles.append(trouble)
                continue
            if result.fault != "validator":
                return result
            excuses.append(result)  # Another may have the profile, or more context.
        for kind in Unavailable, Failed:
            for found in troubles:
                if isinstance(found, kind):
                    raise found
        if excuses:
            return excuses[0]
        raise troubles[0]

    async def profiles(self) -> set[str]:
        found = (
            fetch_profile(self._http, f"{root}/v1", key) for root, key in self._roots
        )
        return set(filter(None, await asyncio.gather(*found)))

    async def _ask(self, url: str, headers: dict[str, str], body: str) -> Result:
        try:
            async with self._http.post(
                url,
                data=io.BytesIO(body.encode()),
                headers=headers | {"Content-Type": "application/json"},
                timeout=_TIMEOUT,
                allow_redirects=False,
            ) as reply:
                status, content = reply.status, await reply.read()
        except aiohttp.ClientError as error:
            raise Unavailable(f"{url} cannot be reached: {error}") from None
        except TimeoutError:
            raise Failed(f"{url} gave no verdict in time") from None
        if status == 404 and b"model" in content:
            raise Refused("unknown_model")
        if status in _REFUSALS:
            raise Refused("validator_refused")
        if status != 200:
            raise (Failed if status == 500 else Unavailable)(f"{url} answered {status}")
        try:
            result = Result.model_validate_json(content)
        except ValidationError:
            raise Unavailable(f"{url} does not give validation results") from None
        if result.reason == "validator_error":
            raise Failed(f"{url} failed on this answer")
        return result


async def fetch_profile(
    http: aiohttp.ClientSession, base: str, headers: dict[str, str]
) -> str | None:
    """Of a server that runs the fork."""
    url = f"{base}/validation/profile"
    try:
        async with http.get(
            url, headers=headers, timeout=_SHORT_TIMEOUT, allow_redirects=False
        ) as reply:
            if reply.status == 200 and (reply.content_length or 2**20) < 2**20:
                return str((await reply.json())["sha256"])
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
        pass
    return None
