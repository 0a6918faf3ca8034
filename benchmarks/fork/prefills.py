# SPDX-License-Identifier: Apache-2.0
"""What validating costs beside generating, and what it does to another client's stream.

Times are the CPU time of the server's processes. The engine has one thread, so on an
idle machine they are also what a client waits.
"""

import json
import random
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks.tables import print_table
from tests.support.servers import CHAT, Server, serve
from tests.support.traffic import Json, chat_request

# The olmo3 parser's markers are ordinary tokens, so any tokenizer has them.
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
    "<think>{% if not think %}\n</think>\n{% endif %}"
)
_SERVER_ARGS = (
    *("--reasoning-parser", "olmo3", "--chat-template", _TEMPLATE),
    *("--max-num-batched-tokens", "512"),
    "--no-enable-prefix-caching",  # The prompt is computed, as on another node.
)
# Too long a list to end within the answer.
_WORDS = {"type": "array", "items": {"pattern": "^[a-z]{3,9}$", "type": "string"}}
_SCHEMA = {
    "type": "object",
    "properties": {"words": {**_WORDS, "minItems": 200}},
    "required": ["words"],
    "additionalProperties": False,
}
_TOP_K: Json = {"temperature": 0.7, "top_k": 20}
_CASES: dict[str, Json] = {
    "temperature 0.7, top_k 20": _TOP_K,
    "top_p 0.9, repetition_penalty 1.1": {"top_p": 0.9, "repetition_penalty": 1.1},
    "a JSON schema": {**_TOP_K, "structured_outputs": {"json": _SCHEMA}},
    "a thinking budget": {
        **_TOP_K,
        "chat_template_kwargs": {"think": True},
        "thinking_token_budget": 64,
    },
}
_LENGTH, _AT_ONCE = 128, 4

Clock = Callable[[], float]


def cpu_clock(server: Server) -> Clock:
    processes = server.processes()
    return lambda: sum(sum(process.cpu_times()[:2]) for process in processes)


def make_request(seed: int, length: int, fields: Json) -> Json:
    fields = {"max_tokens": length, "min_tokens": length, **fields}
    return chat_request(random.Random(seed), **fields, return_token_ids=True)


def validate(server: Server, request: Json, response: Json) -> None:
    if (result := server.validate(request, response))["verdict"] != "honest":
        raise RuntimeError(f"An honest answer did not pass: {result}")


def cost_row(server: Server, name: str, rounds: int) -> tuple[str, ...]:
    clock, seconds = cpu_clock(server), []
    warm_up = make_request(0, 2, _CASES[name])  # Compiles the grammar.
    validate(server, warm_up, server.chat(warm_up))
    for seed in range(rounds):
        request, start = make_request(seed, _LENGTH, _CASES[name]), clock()
        response, generated = server.chat(request), clock()
        validate(server, request, response)
        seconds.append((generated - start, clock() - generated))
        if response["usage"]["completion_tokens"] != _LENGTH:
            raise RuntimeError(f"The answer with {name} ended early.")
    making, checking = np.median(seconds, axis=0)
    return name, f"{making:.1f}", f"{checking:.2f}", f"1/{making / checking:.1f}"


def gaps_beside(server: Server, work: Callable[[], object]) -> tuple[np.ndarray, float]:
    """A stream's times between tokens while `work` runs, and how long that takes."""
    clock, arrivals = cpu_clock(server), []
    has_begun, is_done = threading.Event(), threading.Event()

    def listen() -> None:
        request = make_request(0, 512, {**_TOP_K, "stream": True})
        with server.post(CHAT, request, stream=True) as reply:
            for line in reply.iter_lines():
                if line and json.loads(line[6:])["choices"][0].get("token_ids"):
                    arrivals.append(clock())
                    has_begun.set()
                if is_done.is_set() and line:
                    return

    with ThreadPoolExecutor(1) as pool:
        listening = pool.submit(listen)
        listening.add_done_callback(lambda _: has_begun.set())
        has_begun.wait()
        start = clock()
        try:
            work()
        finally:
            seconds = clock() - start
            is_done.set()
        listening.result()
    return np.diff(arrivals), seconds


def latency_rows(server: Server) -> list[tuple[str, ...]]:
    request = make_request(0, _LENGTH, _TOP_K)
    answer = server.chat(request)
    tokens = answer["prompt_token_ids"] + answer["choices"][0]["token_ids"]

    def prefill() -> None:
        body = {"prompt": tokens, "max_tokens": 1, "temperature": 0}
        server.post("/v1/completions", body).raise_for_status()

    def several(call: Callable[[], None]) -> None:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(lambda _: call(), range(_AT_ONCE)))

    loads: dict[str, Callable[[], object]] = {
        "nothing": partial(threading.Event().wait, 5),
        f"{_AT_ONCE} validations": partial(
            several, partial(validate, server, request, answer)
        ),
        "the same tokens, as ordinary prompts": partial(several, prefill),
    }
    rows = []
    for name, load in loads.items():
        gaps, seconds = gaps_beside(server, load)
        cells = (f"{gap * 1e3:.0f}" for gap in (np.median(gaps), gaps.max()))
        rows.append((name, *cells, "" if name == "nothing" else f"{seconds:.1f}"))
    return rows


def run(rounds: int) -> None:
    with serve(*_SERVER_ARGS) as server:
        print_table(
            (f"{_LENGTH} tokens", "generate, s", "validate, s", "ratio"),
            (cost_row(server, name, rounds) for name in _CASES),
        )
        print_table(
            ("a stream beside", "median gap, ms", "longest, ms", "they take, s"),
            latency_rows(server),
        )
