# SPDX-License-Identifier: Apache-2.0
"""A client light enough to keep a fast server busy: it parses nothing while timed."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import aiohttp
import orjson

from tests.support.servers import API_KEY, Server

_HEADERS = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}


class Timed(NamedTuple):
    seconds: float
    api_seconds: float
    """The API process's CPU time."""
    replies: list[bytes]


def post_all(server: Server, path: str, bodies: Sequence[Any], at_once: int) -> Timed:
    encoded, api = list(map(orjson.dumps, bodies)), server.processes()[0]
    cpu, start = sum(api.cpu_times()[:2]), time.perf_counter()
    replies = asyncio.run(_post_all(server.url + path, encoded, at_once))
    return Timed(time.perf_counter() - start, sum(api.cpu_times()[:2]) - cpu, replies)


async def _post_all(url: str, bodies: list[bytes], at_once: int) -> list[bytes]:
    connector = aiohttp.TCPConnector(limit=at_once)
    unlimited = aiohttp.ClientTimeout()  # The step has a limit.
    async with aiohttp.ClientSession(
        connector=connector, headers=_HEADERS, timeout=unlimited
    ) as session:

        async def post(body: bytes) -> bytes:
            async with session.post(url, data=body) as reply:
                content = await reply.read()
            # A stream has said 200 by the time that it fails.
            if not reply.ok or b'data: {"error"' in content[-2000:]:
                error = content[max(content.rfind(b'{"error"'), 0) :][:2000]
                raise RuntimeError(f"{url} failed: {error.decode(errors='replace')}")
            return content

        return await asyncio.gather(*map(post, bodies))
