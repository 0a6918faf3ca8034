# SPDX-License-Identifier: Apache-2.0
"""What the gateway costs an app: CPU time beside LiteLLM's proxy, and delay."""

import argparse
import asyncio
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
from aiohttp import web

from benchmarks.costs import Row
from tests.support.auditor import Auditor
from tests.support.gateway import litellm_proxy
from tests.support.servers import Server, running
from tests.support.toy_vllm import MODEL, ToyVllm

PACE_SECONDS = 0.02
_STREAMS, _TOKENS, _ROUNDS = 8, 128, 3


@web.middleware
async def _paced(request: web.Request, handler: Any) -> web.StreamResponse:
    whole = await handler(request)
    if whole.content_type != "text/event-stream":
        return whole
    response = web.StreamResponse(headers={"Content-Type": whole.content_type})
    await response.prepare(request)
    for event in whole.text.split("\n\n")[:-1]:
        await response.write(f"{event}\n\n".encode())
        await asyncio.sleep(PACE_SECONDS)
    return response


@contextmanager
def toy_server() -> Iterator[Server]:
    """In a process of its own, with a stream's tokens at an even pace."""
    with running([sys.executable, "-m", __name__], {}, "/v1/models") as server:
        yield server


async def stream(http: aiohttp.ClientSession, base: str, tokens: int) -> list[float]:
    """When it was asked for, and when each piece came."""
    messages = [{"role": "user", "content": f"{time.time()}" + " w00300" * 50}]
    body = {"model": MODEL, "messages": messages, "max_tokens": tokens, "stream": True}
    times, text = [time.perf_counter()], b""
    async with http.post(f"{base}/chat/completions", json=body) as reply:
        async for piece in reply.content.iter_any():
            times.append(time.perf_counter())
            text += piece
    if b"[DONE]" not in text:
        raise RuntimeError(f"A stream was cut short: {text[-300:]!r}")
    return times


async def _streams(base: str, count: int, tokens: int, key: str) -> list[list[float]]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {key}"},
    ) as http:
        return await asyncio.gather(*(stream(http, base, tokens) for _ in range(count)))


def _seconds_a_token(relay: Server, base: str) -> float:
    def spent() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in relay.processes())

    before = spent()
    asyncio.run(_streams(relay.url + base, _STREAMS, _TOKENS, relay.key))
    return (spent() - before) / (_STREAMS * _TOKENS)


def rows() -> Iterator[Row]:
    with toy_server() as toy, tempfile.TemporaryDirectory() as folder:
        # With no judge, so that only relaying and storing are counted.
        options = "serve", "--provider", f"acme={toy.url}/v1"
        with (
            Auditor(Path(folder), *options) as auditor,
            litellm_proxy("hosted_vllm", toy) as proxy,
        ):
            relays = (
                (Server(auditor.url, auditor.process.pid), "/acme/v1"),
                (proxy, "/v1"),
            )
            rounds = [
                [_seconds_a_token(*r) for r in relays] for _ in range(1 + _ROUNDS)
            ]
        ours, theirs = map(median, zip(*rounds[1:], strict=True))
    yield Row(
        f"A token of {_STREAMS} streams at {1 / PACE_SECONDS:.0f} tokens a second",
        f"{ours / theirs:.2f} of LiteLLM's proxy "
        f"({ours * 1e6:.0f} and {theirs * 1e6:.0f} µs)",
        "0.5",
        ours <= theirs / 2,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    app = ToyVllm().app()
    app.middlewares.append(_paced)
    web.run_app(app, **vars(parser.parse_args()), access_log=None)
