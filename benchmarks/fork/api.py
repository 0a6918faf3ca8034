# SPDX-License-Identifier: Apache-2.0
"""The API process's CPU time for a validation. With a fast GPU it sets the pace.

One request comes at a time, so the caches are as cold as between real requests.
"""

import json
import random
import time
from functools import partial

import numpy as np

from benchmarks.one_layer import (
    cpu_timer,
    honest_validation,
    one_layer_server,
    validation_body,
)
from benchmarks.tables import print_table
from tests.support.servers import Json, Server
from tests.support.traffic import chat_request

# The API process's work does not depend on it, and the engine's only takes time.
_VOCABULARY = 8192
_LENGTHS = 16, 448, 2048
_ANSWERS: dict[str, Json] = {
    "temperature 1": {},
    "top_k 40": {"top_k": 40},
    "bare": {"inference_id": None, "return_token_ids": True},
}
_SAMPLES_A_ROUND = 3


def _loads_seconds(body: bytes) -> float:
    start = time.thread_time()
    json.loads(body)
    return time.thread_time() - start


def row(server: Server, kind: str, length: int, rounds: int) -> list[str]:
    """Each ratio is a median, of ratios to the peer beside it."""
    request = chat_request(
        random.Random(0), temperature=1.0, max_tokens=length, ignore_eos=True
    )
    chat = partial(server.chat, {"messages": request["messages"], "max_tokens": 1})
    response = server.chat(request := request | _ANSWERS[kind])
    validate = honest_validation(server, request, response)
    body, seconds = validation_body(request, response), cpu_timer(server)
    validate(), chat()
    samples = []
    for _ in range(rounds * _SAMPLES_A_ROUND):
        ours, peer, loads = seconds(validate)[0], seconds(chat)[0], _loads_seconds(body)
        samples.append((1e3 * ours, ours / loads, ours / peer, 1e3 * peer))
    figures = [f"{figure:.2f}" for figure in np.median(samples, 0)]
    if kind == "bare":
        figures[1] = ""  # Its body is too small to be a measure.
    return [f"{length:,} tokens, {kind}", *figures]


def run(rounds: int) -> None:
    peers = "times `json.loads`", "times a one-token chat", "which is, ms"
    with one_layer_server(_VOCABULARY) as server:
        print_table(
            ("validating", "ms", *peers),
            (row(server, kind, n, rounds) for n in _LENGTHS for kind in _ANSWERS),
        )
