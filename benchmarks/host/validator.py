# SPDX-License-Identifier: Apache-2.0
"""The API process's CPU time and memory for a whole validation.

Everything is real from the bytes of the HTTP body to the engine's message and back: the
route, both stages, AsyncLLM and msgpack. There is no socket. Needs Linux and glibc.
"""

import argparse
import asyncio
import ctypes
import gc
import json
import os
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import uvloop
from fastapi import FastAPI

from benchmarks.host.recorded_answers import MeasuringEngine, RecordedAnswer
from benchmarks.tables import print_table
from tests.support.servers import CHAT, LOCAL_ENV, SMALL_MODEL
from tests.support.traffic import Json, chat_request
from vllm import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.openai.validation.contract import ContractValidation
from vllm.entrypoints.openai.validation.routes import endpoint
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.validation import cases, replay
from vllm.validation.cases import read_contract_request
from vllm_verify.wire.document import BodyMeter

_STEPS: dict[str, tuple[Any, ...]] = {
    "meter": (BodyMeter, "add"),
    "decode": (endpoint, "decode_packed"),
    "read": (cases, "read_answer"),
    "digest": (replay, "answer_digest"),
    "replay": (replay, "check_artifact"),
    "text": (ContractValidation, "_check_delivery"),
    "score": (ContractValidation, "_score", "_judge"),
}
_SAMPLING: dict[int, Json] = {40: {"top_k": 40}, 65: {}}
_PART_BYTES = 2**18  # What uvloop reads from a socket at once.
_AT_ONCE = 32


@dataclass
class Host:
    app: FastAPI
    engine: MeasuringEngine

    async def prepare(self, length: int, entries: int, stream: bool) -> bytes:
        request = chat_request(
            random.Random(0),
            temperature=1.0,
            max_tokens=length,
            stream=stream,
            **_SAMPLING[entries],
        )
        route = self.app.state.openai_serving_chat.adapter
        rendered = await route.render(route.read_request(request))
        answer = RecordedAnswer(
            rendered, read_contract_request(request).base_seed, length
        )
        assert answer.entries == entries, answer.entries
        self.engine.load(answer)
        body = answer.body(request)
        await self.validate(body)
        freeze_gc_heap()  # As a server does once it has started.
        return body

    async def validate(self, body: bytes) -> None:
        starts, reply = iter(range(0, len(body), _PART_BYTES)), bytearray()

        async def receive() -> Json:
            if (start := next(starts, None)) is None:
                return await asyncio.Future()  # The client stays connected.
            await asyncio.sleep(0)
            end = start + _PART_BYTES
            more = end < len(body)
            return {"type": "http.request", "body": body[start:end], "more_body": more}

        async def send(message: MutableMapping[str, Any]) -> None:
            reply.extend(message.get("body", b""))

        scope = {
            "type": "http",
            "method": "POST",
            "scheme": "http",
            "path": f"{CHAT}/validate",
            "query_string": b"",
            "headers": [(b"content-type", b"application/json")],
        }
        await self.app(scope, receive, send)
        if json.loads(reply).get("verdict") != "honest":
            raise RuntimeError(f"The answer was not found honest: {reply.decode()}")

    async def seconds(self, body: bytes, at_once: int = 1) -> float:
        """CPU time for each validation."""
        start = time.process_time()
        await asyncio.gather(*(self.validate(body) for _ in range(at_once)))
        return (time.process_time() - start) / at_once


async def start_host(longest: int) -> Host:
    os.environ.update(LOCAL_ENV, VLLM_ALLOW_LONG_MAX_MODEL_LEN="1")
    engine = MeasuringEngine()
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(
        ["--model", SMALL_MODEL, "--enforce-eager", f"--max-model-len={longest + 256}"]
    )
    with patch.object(EngineCoreClient, "make_async_mp_client", return_value=engine):
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs.from_cli_args(args))
    app = build_app(args, ("generate",), llm.model_config)
    await init_app_state(llm, app.state, args, ("generate",))
    return Host(app, engine)


def loads_seconds(body: bytes) -> float:
    start = time.process_time()
    json.loads(body)
    return time.process_time() - start


@contextmanager
def timing_steps() -> Iterator[Counter[str]]:
    spent: Any = Counter()

    def timed(step: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start = time.thread_time()
            result = function(*args)
            spent[step] += time.thread_time() - start
            return result

        return call

    with ExitStack() as patches:
        for step, (owner, *names) in _STEPS.items():
            for name in names:
                wrapped = timed(step, getattr(owner, name))
                patches.enter_context(patch.object(owner, name, wrapped))
        yield spent


async def cpu_row(host: Host, body: bytes, length: int, rounds: int) -> list[str]:
    """Each figure is a median of ratios to the `json.loads` calls beside it."""
    samples = []
    for _ in range(rounds):
        peer = alone = 0.0
        with timing_steps() as spent:
            for _ in range(_AT_ONCE // 4):
                peer += loads_seconds(body)
                alone += await host.seconds(body)
        together = await host.seconds(body, _AT_ONCE) * (_AT_ONCE // 4)
        steps = [spent[step] for step in _STEPS]
        costs = *steps, alone - sum(steps), alone, together
        each = peer / (_AT_ONCE // 4) / length * 1e6
        samples.append([each, *(cost / peer for cost in costs)])
    return [f"{median(column):.2f}" for column in zip(*samples, strict=True)]


def _resident_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


async def memory_row(host: Host, body: bytes, length: int) -> list[str]:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Memory that is only reused would not count.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _resident_bytes("VmRSS")
    seconds = await host.seconds(body)
    beyond = _resident_bytes("VmHWM") - before - len(body)
    return [
        f"{len(body) / 2**20:.0f}",
        f"{beyond / 2**20:.0f}",
        f"{beyond / len(body):.2f}",
        f"{seconds / length * 1e6:.1f}",
        f"{seconds / loads_seconds(body):.2f}",
    ]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--long", type=int, nargs="*", default=[13_107, 131_072])
    args = parser.parse_args()
    host = await start_host(max([args.length, *args.long]))
    shapes = {"whole": False, "streamed": True}

    rows = []
    for entries in _SAMPLING if args.rounds else ():
        for shape, stream in shapes.items():
            body = await host.prepare(args.length, entries, stream)
            costs = await cpu_row(host, body, args.length, args.rounds)
            rows.append([f"{entries} entries, {shape}", *costs])
    totals = "rest", "in all", f"{_AT_ONCE} at once"
    print_table(("times `json.loads`", "which is, µs", *_STEPS, *totals), rows)

    rows = []
    for shape, stream in shapes.items():
        for length in args.long:
            body = await host.prepare(length, 65, stream)
            costs = await memory_row(host, body, length)
            rows.append([f"{length:,} tokens, {shape}", *costs])
    sizes = "body, MiB", "peak beyond it, MiB", "times the body"
    print_table(("65 entries", *sizes, "µs a token", "times `json.loads`"), rows)


if __name__ == "__main__":
    uvloop.run(main())
