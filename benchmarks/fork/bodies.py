# SPDX-License-Identifier: Apache-2.0
"""Stage 1 of the longest answers, and refusing the largest bodies, with no server."""

import json
import multiprocessing
import random
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from benchmarks.tables import print_table
from tests.support.documents import UNLISTED, honest_body, streamed
from vllm.v1.sample.deterministic_utils import TAIL, DrawRule
from vllm.v1.sample.exact_draw import draw_tokens
from vllm.validation.cases import read_contract_request
from vllm.validation.replay import validate_offline
from vllm.validation.wire.positions import decode_packed
from vllm_verify.wire import document

_job: Callable[[], object]  # Forked children inherit it, so no body is copied.


def long_stream(tokens: int) -> bytes:
    """An honest answer with 65 entries at each position, in one chunk a token."""
    rng = random.Random(0)
    listings = [
        {str(key): f"{-12 * rng.random():.6f}" for key in (*ids, TAIL)}
        for ids in (rng.sample(range(1000, 200_000), 64) for _ in range(1000))
    ]
    lists = rng.choices(listings, k=tokens)
    body = streamed(honest_body(temperature=1.0), pieces=1)
    base_seed = read_contract_request(body["request"]).base_seed
    drawn = draw_tokens(lists, DrawRule("1.0"), base_seed, 0, allow_tail=True)
    first, last = body["response"]
    header = first["choices"][0]["artifact"]
    choices = []
    for offset, (token, logprobs) in enumerate(zip(drawn, lists, strict=True)):
        position = {"token": UNLISTED if token == TAIL else token, "logprobs": logprobs}
        piece = {**({} if offset else header), "positions": [position]}
        choices.append(
            {"delta": {"content": "a"}, "artifact": piece, "artifact_offset": offset}
        )
    choices[-1]["finish_reason"] = "stop"
    last["usage"] = {"prompt_tokens": 1, "completion_tokens": tokens}
    body["response"] = [*({"choices": [choice]} for choice in choices), last]
    return json.dumps(body, separators=(",", ":")).encode()


def over_limit_bodies() -> Iterator[tuple[str, bytes]]:
    """Each is as long as is allowed. In the last two, the fault is at the very end."""
    size, too_deep = document.MAX_BODY_BYTES - 200, b"[" * (document.MAX_DEPTH + 1)
    yield "`[[],[],...`", b"[" + b"[]," * (size // 3)
    yield "`[0,0,...`", b"[" + b"0," * (size // 2)
    yield "a string of brackets, then nesting", b'"' + b"[" * size + b'"' + too_deep
    yield "escapes, then nesting", b'"' + b'\\"' * (size // 2) + b'"' + too_deep


def validate(body: bytes) -> None:
    document.BodyMeter().add(body)
    result = validate_offline(decode_packed(body))
    if result.verdict != "honest":
        raise RuntimeError(f"{result.detail} Is the native core built?")


def refuse(body: bytes) -> None:
    try:
        document.decode_document(body)
    except document.OverLimit:
        return
    raise RuntimeError("The body was not refused.")


def _run_job() -> tuple[float, float]:
    before, start = resource.getrusage(resource.RUSAGE_SELF), time.process_time()
    _job()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before.ru_maxrss
    return time.process_time() - start, peak / 1024


def row(name: str, job: Callable[[], object], rounds: int) -> tuple[str, ...]:
    global _job
    _job, samples = job, []
    for _ in range(rounds):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            samples.append(child.submit(_run_job).result())
    seconds, mebibytes = np.median(samples, 0)
    return name, f"{seconds:.2f}", f"{mebibytes:.0f}"


def rows(rounds: int) -> Iterator[tuple[str, ...]]:
    for tokens in 13_107, 131_072:
        body = long_stream(tokens)
        name = f"{tokens:,} tokens, {len(body) / 2**20:.0f} MiB"
        yield row(f"{name}: `json.loads`", partial(json.loads, body), rounds)
        yield row(f"{name}: Stage 1", partial(validate, body), rounds)
    for name, body in over_limit_bodies():
        yield row(f"refusing {name}", partial(refuse, body), rounds)


def run(rounds: int) -> None:
    print_table(("body", "CPU, s", "peak beyond the body, MiB"), rows(rounds))
