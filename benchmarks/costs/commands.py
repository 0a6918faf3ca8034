# SPDX-License-Identifier: Apache-2.0
"""The CPU time of each command, start-up included, and of each Python call, on a small
input and on one ten times as large."""

import json
import resource
import shlex
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import requests
from aiohttp import web

from benchmarks.costs import Row
from tests.support.cheats.noise import RECORDED_NATS
from tests.support.gonka_fleet import Node, made_up_text, replay_alone
from tests.support.saved_answers import made_up_record, made_up_result
from tests.support.stand_ins import serving
from tests.support.toy_chats import ToyChat, chat_app
from tests.support.toy_vllm import MODEL, Json, ToyVllm
from vllm.validation.cases import preimage_of
from vllm.validation.replay import validate_offline
from vllm_verify.evidence.betting import judge
from vllm_verify.evidence.ledger import Ledger
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.result import ValidationResponse
from vllm_verify.wire.document import decode_document

# Quadratic time would give 100.
_LINEAR, _MOST_START_UP = 12, 1.5
_ROUTE = "/v1/chat/completions"
_LIBRARIES = "numpy, pydantic.main, msgspec, aiohttp"
_TO_JUDGE = f"{_LIBRARIES}, httpx2, jinja2, jsonschema, regex"


class Cost(NamedTuple):
    seconds: float
    mib: float
    """The peak, of all its processes together."""


def _cost(command: str, drive: Callable[[Any], None] | None = None) -> Cost:
    """`drive` gets the running process, if that is a server."""
    program, *words = shlex.split(command)
    argv = [str(Path(sys.executable).with_name(program)), *words]
    before, peak = _children_seconds(), 0
    output = subprocess.PIPE if drive else subprocess.DEVNULL
    with tempfile.TemporaryFile("w+") as errors:
        with psutil.Popen(argv, stdout=output, stderr=errors) as process:
            if drive:
                drive(process)
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    family = process, *process.children()
                    peak = max(peak, sum(each.memory_info().rss for each in family))
                time.sleep(0.05)
        if process.returncode not in (0, 1, 3):
            errors.seek(0)
            raise RuntimeError(f"{command} gave {process.returncode}: {errors.read()}")
    return Cost(_children_seconds() - before, peak / 2**20)


def _children_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _growth(job: str, size: int, unit: str, cost: Callable[[int], Cost]) -> Row:
    small, large = cost(size), cost(10 * size)
    ratio = large.seconds / small.seconds
    memory = f", {small.mib:.0f} to {large.mib:.0f} MiB" if large.mib else ""
    return Row(
        f"`{job}`, from {size:,} to {10 * size:,} {unit}",
        f"{ratio:.1f} times ({small.seconds:.2g} to {large.seconds:.2g} s{memory})",
        f"Linear: {_LINEAR} times",
        ratio <= _LINEAR,
    )


def _command(job: str, size: int, unit: str, options: str) -> Row:
    """`#` in its options stands for the size."""
    command = f"{job} {options}"
    return _growth(job, size, unit, lambda n: _cost(command.replace("#", str(n))))


def _start_up(job: str, options: str, libraries: str) -> Row:
    own = _cost(f"{job} {options}").seconds
    ratio = own / _cost(f"python -c 'import {libraries}'").seconds
    return Row(
        f"`{job}`, on the least input",
        f"{ratio:.1f} times the import of its libraries ({own:.2f} s)",
        f"{_MOST_START_UP} times",
        ratio <= _MOST_START_UP,
    )


def _write(name: str, records: Iterable[Json], *sizes: int) -> None:
    """The first so many, in a file for each size."""
    lines = [json.dumps(record) + "\n" for record in records]
    for size in sizes:
        Path(f"{name}{size}").write_text("".join(lines[:size]))


def _artifacts() -> Iterator[Row]:
    _write("short", (made_up_record(f"id-{n}", 64) for n in range(200)), 1, 20, 200)
    yield _start_up("vllm validate check", "short1", f"vllm, {_TO_JUDGE}")
    yield _command("vllm validate check", 20, "answers", "short# --report r.html")
    long = {size: made_up_record("long", size) for size in (1000, 10_000)}
    for size, record in long.items():
        Path(f"long{size}").write_text(json.dumps(record))
    yield _command("vllm validate check", 1000, "tokens", "long# --report r.html")
    yield _command("vllm validate explain", 1000, "tokens", "long#")

    def result_of(size: int) -> Any:
        body = long[size] | {"per_position": True}
        return ValidationResponse.model_validate(made_up_result(body))

    def timed(call: Callable[..., Any], given: Callable[[int], Any], size: int) -> Cost:
        once = partial(call, given(size))
        return Cost(min(timeit.repeat(once, timer=time.process_time, number=1)), 0)

    calls: list[tuple[Any, Any, str]] = [
        (decode_document, lambda n: Path(f"long{n}").read_bytes(), "decode_document"),
        (validate_offline, long.get, "validate_offline"),
        (preimage_of, long.get, "preimage_of"),
        (lambda r: judge(r.distance.positions, PRODUCTION), result_of, "judge"),
    ]
    for call, given, name in calls:
        yield _growth(name, 1000, "tokens", partial(timed, call, given))

    def fill(results: list[ValidationResponse]) -> None:
        ledger = Ledger()
        for result in results:
            ledger.add(result)

    one = [result_of(1000)]
    yield _growth("Ledger.add", 100, "answers", partial(timed, fill, one.__mul__))


def _recorded_replays() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    nodes = (Node(RECORDED_NATS, n % 20 < 19) for n in range(120))
    pairs = [node.pair(made_up_text(rng, 128), rng) for node in nodes]
    _write("replays", pairs, 1, 12, 120)
    sides = ({"executor": p["response"], "validator": p["reference"]} for p in pairs)
    _write("pairs", sides, 12, 120)
    yield _start_up("vllm-audit check", "replays1", _TO_JUDGE)
    options = "replays# --sampler v1-cuda"
    yield _command("vllm-audit check", 12, "replays", f"{options} --similarity")
    yield _command("vllm-audit calibrate", 12, "replays", f"{options} --output p")
    yield _command("vllm validate calibrate", 12, "pairs", "pairs# --pairs --output p")

    async def replay(http: web.Request) -> web.Response:
        return web.json_response(pairs[int(http.query["n"])]["reference"])

    def validate(count: int, tap: Any) -> None:
        try:
            url = json.loads(tap.stdout.readline())["url"]
            for n, pair in enumerate(pairs[:count]):
                request = replay_alone(pair)["request"]
                requests.post(f"{url}{_ROUTE}?n={n}", json=request, timeout=60)
        finally:
            tap.terminate()
        summary = json.loads(tap.stdout.read().splitlines()[-1])
        if summary["honest"] + summary["fraud"] + summary["inconclusive"] < count:
            raise RuntimeError(f"The tap did not judge all: {summary}")

    (node := web.Application()).router.add_post(_ROUTE, replay)
    with serving(node) as url:
        tap = f"vllm-audit tap --node {url} --port 0 --json --quiet"
        yield _growth(
            "vllm-audit tap", 12, "replays", lambda n: _cost(tap, partial(validate, n))
        )


def _stored_answers() -> Iterator[Row]:
    def record(url: str, seed: int) -> Json:
        request: Json = {"model": MODEL, "seed": seed, "max_tokens": 64}
        request["logprobs"] = True
        request["messages"] = [{"role": "user", "content": f"Job {seed}" + "!" * seed}]
        reply = requests.post(url + _ROUTE, json=request, timeout=60)
        return {"executor": "acme", "request": request, "response": reply.json()}

    with serving(ToyVllm().app()) as url:
        _write("log", (record(url, seed) for seed in range(80)), 8, 80)
        own = f"log# --reference {url}"
        yield _command("vllm-audit check", 8, "answers and a reference", own)
        yield _command("vllm-audit import", 8, "answers", f"{own} --db sqlite:///db#")
    own = "--provider acme --db sqlite:///db#"
    yield _command("vllm-audit export", 8, "answers", f"{own} --output #.zip")
    yield _command("vllm-audit check", 8, "answers in a bundle", "#.zip")
    yield _command("vllm-audit dismiss", 8, "answers", f"{own} --note a --judge-again")


def _probes() -> Iterator[Row]:
    chats = {f"p{n}": ToyChat(0.05 if n % 2 else 1.2) for n in range(10)}
    with serving(chat_app(chats | {"ref": ToyChat()})) as url:
        reference = f"{url}/ref/v1"
        own = f"--reference {reference} --output baseline# --count #"
        yield _command("vllm-audit baseline", 20, "prompts", own)

        def providers(count: int) -> dict[str, str]:
            return {name: f"{url}/{name}/v1" for name in list(chats)[:count]}

        def probe(count: int) -> Cost:
            named = (f"--provider={n}={u}" for n, u in providers(count).items())
            own = f"--baseline baseline200 --db sqlite:///probe{count}"
            return _cost(f"vllm-audit probe {own} {' '.join(named)}")

        def call(count: int) -> Cost:
            own = f"{providers(count)}, reference={reference!r}, budget=100"
            return _cost(f'python -c "import vllm_audit; vllm_audit.probe({own})"')

        yield _growth("vllm-audit probe", 1, "providers", probe)
        yield _growth("vllm_audit.probe", 1, "providers", call)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield _start_up("vllm-audit --help", "", _LIBRARIES)
        for part in _artifacts, _recorded_replays, _stored_answers, _probes:
            yield from part()
