# SPDX-License-Identifier: Apache-2.0
"""Serving throughput and API-server CPU, with the feature on and off."""

import argparse
import random
import time
from collections import defaultdict

import numpy as np

from benchmarks.tables import print_table
from benchmarks.traffic import COMMON_SAMPLING, Json, chat_request
from tools.local_server import Server, serve

_BATCH, _LENGTH = 32, 32
_STOCK: Json = {"inference_id": None}
_GONKA: Json = {**_STOCK, "logprobs": True, "top_logprobs": 5}


def run_round(server: Server, fields: Json, seed: int) -> tuple[float, float]:
    """Tokens a second, and the API server's CPU microseconds a token."""
    rng = random.Random(seed)
    fields = {"max_tokens": _LENGTH, "ignore_eos": True, "stream": True, **fields}
    batch = [
        chat_request(rng, **rng.choice(COMMON_SAMPLING), **fields)
        for _ in range(_BATCH)
    ]
    api = server.processes()[0]
    cpu, start = sum(api.cpu_times()[:2]), time.perf_counter()
    server.chat_all(batch, _BATCH)
    seconds, tokens = time.perf_counter() - start, _BATCH * _LENGTH
    return tokens / seconds, (sum(api.cpu_times()[:2]) - cpu) / tokens * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds

    no_cache = "--no-enable-prefix-caching"
    with (
        serve(no_cache, env={"VLLM_DETERMINISTIC_SAMPLING": "0"}) as off,
        serve(no_cache) as on,
    ):
        cases = {
            "flag off, seeded, `top_logprobs: 5`": (off, _GONKA),
            "flag off, seeded": (off, _STOCK),
            "flag on, seeded": (on, _STOCK),
            "flag on, `inference_id`": (on, {}),
        }
        results = defaultdict(list)
        for seed in range(rounds + 1):  # The first round warms up.
            for name, (server, fields) in cases.items():
                results[name].append(run_round(server, fields, seed))

    medians = {name: np.median(values[1:], axis=0) for name, values in results.items()}
    peer = next(iter(medians.values()))
    print_table(
        ("requests", "tokens/s", "ratio", "API CPU, µs/token", "ratio"),
        (
            (
                name,
                f"{m[0]:.1f}",
                f"{m[0] / peer[0]:.2f}",
                f"{m[1]:.0f}",
                f"{m[1] / peer[1]:.2f}",
            )
            for name, m in medians.items()
        ),
    )


if __name__ == "__main__":
    main()
