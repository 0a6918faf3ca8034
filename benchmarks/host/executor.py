# SPDX-License-Identifier: Apache-2.0
"""The API process's CPU time and memory for each generated token.

Everything is real from the engine's message to the bytes of the HTTP body: the msgpack
decoder, AsyncLLM, its metrics, the chat route and its middleware. There is no socket.
"""

import argparse
import asyncio
import os
import random
import sys
import time
import tracemalloc
from collections.abc import Mapping
from typing import Any
from unittest.mock import patch

import numpy as np
import orjson
import torch
import uvloop
from fastapi import FastAPI

from benchmarks.host.recorded_engine import RecordedEngine
from benchmarks.tables import print_table
from tests.support.logit_cases import step_inputs
from tests.support.servers import CHAT, LOCAL_ENV, SMALL_MODEL
from tests.support.traffic import Json, chat_request
from vllm import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.tokenizers import get_tokenizer
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.sample.deterministic_utils import DrawRule
from vllm.v1.sample.ops.deterministic import deterministic_sample
from vllm.v1.sample.ops.draw_layout import UNUSED_ID

_VOCABULARY = 151_936
_TEXT = (
    "The keeper climbed the stairs at dusk, trimmed the wick and wrote the weather in "
    "his log. No ship had passed for nine days, but he lit the lamp all the same."
)
_POST = {
    "type": "http",
    "method": "POST",
    "scheme": "http",
    "path": CHAT,
    "query_string": b"",
    "headers": [(b"content-type", b"application/json")],
}
_STEPS_IN_TURN = 4

Row = tuple[str, ...]


class Load:
    """A full batch of clients of one kind. Each asks again once it has its answer, and
    their first answers differ in length, so that they finish at different steps."""

    def __init__(
        self, app: FastAPI, batch: int, length: int, verifiable: bool, stream: bool
    ) -> None:
        self._app, self._engine = app, app.state.engine_client.engine_core
        self._batch, self._length, self._verifiable = batch, length, verifiable
        self._fields: Json = {"temperature": 1.0, "stream": stream}
        if not verifiable:
            self._fields["inference_id"] = None
        self._rng, self._is_open = random.Random(0), True
        self._sent_bytes = self._sent_chunks = 0
        self._clients = asyncio.gather(
            *(self._client(1 + row * length // batch) for row in range(batch))
        )

    async def run(self, steps: int) -> np.ndarray:
        """For each token: the API's µs, the engine's µs, and the bytes sent."""
        self._sent_bytes = self._sent_chunks = 0
        self._engine.seconds, start = 0.0, time.process_time()
        await self._engine.fill(self._verifiable)
        for _ in range(steps):
            await self._engine.step(self._verifiable)
            await self._engine.fill(self._verifiable)
        engine, tokens = self._engine.seconds, steps * self._batch
        api = time.process_time() - start - engine
        if self._fields["stream"] and self._sent_chunks < tokens:
            raise RuntimeError("The streams had fewer chunks than tokens")
        return np.array([api * 1e6, engine * 1e6, self._sent_bytes]) / tokens

    async def held_bytes(self) -> float:
        """The peak, for each token of the answers in progress."""
        tracemalloc.start()
        await self.run(self._length)  # By its end, every request is a traced one.
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak / self._engine.tokens_in_flight(self._verifiable)

    async def stop(self) -> None:
        self._is_open = False
        await self._engine.step(self._verifiable, finish_all=True)
        await self._clients

    async def _client(self, length: int) -> None:
        while self._is_open:
            body = chat_request(self._rng, **self._fields, max_tokens=length)
            inbox: asyncio.Queue[Json] = asyncio.Queue()
            inbox.put_nowait({"type": "http.request", "body": orjson.dumps(body)})
            await self._app(dict(_POST), inbox.get, self._receive)
            length = self._length

    async def _receive(self, message: Mapping[str, Any]) -> None:
        self._sent_bytes += len(message.get("body", b""))
        self._sent_chunks += 1
        if message.get("status", 200) != 200:
            sys.exit(f"The route answered {message['status']}")


def record_draws(batch: int) -> torch.Tensor:
    """Logits so flat that every listing is full, which is the worst case."""
    logits = 2 * torch.randn(batch, _VOCABULARY, generator=torch.manual_seed(0))
    _, draws = deterministic_sample(*step_inputs(logits, [DrawRule("1.0")] * batch))
    assert (draws[:, :, 0] != UNUSED_ID).all()
    return draws


async def start_app(batch: int) -> FastAPI:
    os.environ.update(LOCAL_ENV)
    tokens = get_tokenizer(SMALL_MODEL).encode(_TEXT)
    engine = RecordedEngine(record_draws(batch), tokens)
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(
        ["--model", SMALL_MODEL, "--enforce-eager"]
    )
    with patch.object(EngineCoreClient, "make_async_mp_client", return_value=engine):
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs.from_cli_args(args))
    app = build_app(args, ("generate",), llm.model_config)
    await init_app_state(llm, app.state, args, ("generate",))
    freeze_gc_heap()  # As a server does once it has started.
    return app


async def compare(app: FastAPI, args: argparse.Namespace, stream: bool) -> list[Row]:
    """A row for plain requests, and one for those with an `inference_id`."""
    loads = [Load(app, args.batch, args.length, kind, stream) for kind in (False, True)]
    for load in loads:
        await load.run(args.length)

    # In short turns, so that the machine's changing speed touches both alike.
    turns = args.rounds * max(1, args.length // _STEPS_IN_TURN)
    costs = [[await load.run(_STEPS_IN_TURN) for load in loads] for _ in range(turns)]
    rounds = np.reshape(costs, (args.rounds, -1, len(loads), 3)).mean(axis=1)
    ratios = rounds[:, 1, 0] / rounds[:, 0, 0]
    ratio = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"

    rows: list[Row] = []
    for index, (name, cell) in enumerate([("seeded", "1"), ("`inference_id`", ratio)]):
        api, engine, sent = np.median(rounds[:, index], axis=0)
        held = await loads[index].held_bytes()
        await loads[index].stop()
        cells = f"{api:.1f}", cell, f"{engine:.1f}", f"{sent:.0f}", f"{held:.0f}"
        rows.append((f"{name}, streamed" if stream else name, *cells))
    return rows


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--length", type=int, default=192)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    app = await start_app(args.batch)
    print_table(
        ("for each token", "API, µs", "ratio", "engine, µs", "sent, B", "held, B"),
        [*await compare(app, args, False), *await compare(app, args, True)],
    )


if __name__ == "__main__":
    uvloop.run(main())
