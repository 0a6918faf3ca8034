# SPDX-License-Identifier: Apache-2.0
"""An app buys answers through the gateway, and watches what it says of the provider."""

import asyncio
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import requests
from aiohttp import web

from benchmarks.scoreboard.prompts import chats
from tests.support.servers import API_KEY, Json, Server, running
from tests.support.stand_ins import serving

ACCUSED = "suspect", "fraud"
_AT_ONCE, _FEWEST_ANSWERS, _LENGTH = 4, 8, 40
# token-difr reads only greedy answers, and Gonka's tape only sampled ones.
_SAMPLING = {"temperature": 0}, {"temperature": 0.7, "top_k": 20}
_POLL_SECONDS = 1


class Reading(NamedTuple):
    state: str
    output_tokens: int
    prompt_tokens: int
    """Billed so far, for the app's requests and the gateway's spot checks."""


@dataclass
class Provider:
    answer: Callable[[Json], Json]
    engine: Server
    """It takes every request but a chat."""
    records: list[Json] = field(default_factory=list)

    def chat(self, request: Json) -> Json:
        response = self.answer(request)
        self.records.append({"request": request, "response": response})
        return response

    def billed(self, kind: str) -> int:
        return sum(record["response"]["usage"][kind] for record in self.records)


@dataclass
class Gateway:
    server: Server
    judge: Server
    selling: dict[str, Provider]

    def buy(
        self, name: str, provider: Provider, model: str, until: Iterable[str], most: int
    ) -> Json:
        """It stops in one of the states `until`, or after `most` output tokens."""
        self.selling[name], readings = provider, []
        send = partial(self.server.post, f"/{name}/v1/chat/completions")
        bodies = [
            {"model": model, "messages": messages, "max_tokens": _LENGTH}
            | _SAMPLING[number % len(_SAMPLING)]
            for number, messages in enumerate(chats())
        ]
        for end in range(_AT_ONCE, len(bodies), _AT_ONCE):
            with ThreadPoolExecutor() as pool:
                for reply in pool.map(send, bodies[end - _AT_ONCE : end]):
                    reply.raise_for_status()
            for entry in self._until_checked(name):
                billed = map(provider.billed, ("completion_tokens", "prompt_tokens"))
                readings.append(last := Reading(entry["state"], *billed))
            is_settled = last.state in until and end >= _FEWEST_ANSWERS
            if is_settled or last.output_tokens >= most:
                break
        del self.selling[name]
        readings = list(dict.fromkeys(readings))
        return {"provider": entry, "readings": readings, "records": provider.records[:]}

    def _until_checked(self, name: str) -> Iterator[Json]:
        while True:
            time.sleep(_POLL_SECONDS)
            listed = self.server.send("GET", "/api/providers").json()["providers"]
            entry = next(each for each in listed if each["name"] == name)
            if entry["waiting"]:  # The gateway tries again, in vain if it is down.
                self.judge.send("GET", "/health").raise_for_status()
            yield entry
            if not entry["pending"]:
                return


@contextmanager
def gateway(names: Iterable[str], judge: Server, is_fork: bool) -> Iterator[Gateway]:
    """`vllm-audit serve`, told only where its providers, judge and database are."""
    selling: dict[str, Provider] = {}

    async def relay(http: web.Request) -> web.Response:
        if not (provider := selling.get(http.match_info["name"])):
            raise web.HTTPServiceUnavailable
        if http.method == "POST":
            try:
                answer = await asyncio.to_thread(provider.chat, await http.json())
            except requests.ConnectionError:  # A spot check can outlast its engine.
                raise web.HTTPServiceUnavailable from None
            return web.json_response(answer)
        path = f"/{http.match_info['path']}"
        reply = await asyncio.to_thread(provider.engine.send, "GET", path)
        return web.json_response(body=reply.content, status=reply.status_code)

    app = web.Application()
    app.router.add_route("*", "/{name}/{path:.*}", relay)
    with serving(app) as url, tempfile.TemporaryDirectory() as folder:
        command = (
            *(sys.executable, "-m", "vllm_audit", "serve"),
            *(f"--provider={name}={url}/{name}/v1" for name in names),
            f"--validator={judge.url}" if is_fork else f"--reference={judge.url}/v1",
            f"--db=sqlite:///{folder}/audit.db",
        )
        keys = dict.fromkeys(("VLLM_AUDIT_REFERENCE_KEY", "VLLM_API_KEY"), API_KEY)
        with running(command, keys, "/") as server:
            yield Gateway(server, judge, selling)
