# SPDX-License-Identifier: Apache-2.0
"""Streams with an `inference_id` beside stock ones, in the whole server's CPU time.

A real model's layers cost both the same, and their noise hides a small difference. So
each setting also runs on a model that has little but its vocabulary, where one server
takes both kinds of request.
"""

import random
from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice

import numpy as np

from benchmarks.one_layer import cpu_timer, one_layer_server
from benchmarks.tables import print_table
from tests.support.servers import NO_FLAG, Server, serve
from tests.support.traffic import COMMON_SAMPLING, Json, chat_request

_LENGTH, _BATCHES = 32, (1, 16)
_VOCABULARY = 49_152  # SmolLM2's
_STOCK: Json = {"inference_id": None, "seed": None}
_COLUMNS = "batch", "stock, ms a token", "ours", "of stock's speed", "API process, µs"


def label(sampling: Json) -> str:
    return ", ".join(f"{name} {value}" for name, value in sampling.items())


def cells(
    stock: Server, ours: Server, settings: Sequence[Json], size: int, rounds: int
) -> tuple[object, ...]:
    def cost(server: Server, fields: Json, seed: int) -> np.ndarray:
        rng = random.Random(seed)
        fields = {"max_tokens": _LENGTH, "ignore_eos": True, "stream": True, **fields}
        mixed = islice(cycle(settings), seed, seed + size)
        batch = [chat_request(rng, **sampling, **fields) for sampling in mixed]
        return cpu_timer(server)(partial(server.chat_all, batch)) / (size * _LENGTH)

    # The first round warms up.
    _, *times = (
        (cost(stock, _STOCK, seed), cost(ours, {}, seed)) for seed in range(rounds + 1)
    )
    api, whole = np.transpose(times)
    speeds = whole[0] / whole[1]
    return (
        size,
        *(f"{1e3 * seconds:.2f}" for seconds in np.median(whole, 1)),
        f"{np.median(speeds):.0%} ({speeds.min():.0%} to {speeds.max():.0%})",
        " to ".join(f"{1e6 * seconds:.0f}" for seconds in np.median(api, 1)),
    )


def run(rounds: int) -> None:
    no_cache = "--no-enable-prefix-caching"
    with serve(no_cache, env=NO_FLAG) as stock, serve(no_cache) as ours:
        print_table(
            ("SmolLM2-135M", *_COLUMNS),
            (
                ("mixed settings", *cells(stock, ours, COMMON_SAMPLING, size, rounds))
                for size in _BATCHES
            ),
        )
    with one_layer_server(_VOCABULARY) as both:
        print_table(
            ("one layer", *_COLUMNS),
            (
                (label(sampling), *cells(both, both, [sampling], size, rounds))
                for sampling in COMMON_SAMPLING
                for size in _BATCHES
            ),
        )
