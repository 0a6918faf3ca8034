# SPDX-License-Identifier: Apache-2.0
"""Serving throughput and API-server CPU, with the feature on and off."""

import argparse
import random
import time
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from benchmarks.tables import print_table
from tests.support.servers import Server, serve
from tests.support.traffic import COMMON_SAMPLING, Json, chat_request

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


def _cells(rounds: np.ndarray, peer: np.ndarray) -> Iterator[str]:
    """Each column's median, then its ratio to the peer's, round by round."""
    for values, ratios in zip(rounds.T, (rounds / peer).T, strict=True):
        yield f"{np.median(values):.0f}"
        yield f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"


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

    peer = np.array(next(iter(results.values()))[1:])
    print_table(
        ("requests", "tokens/s", "ratio", "API CPU, µs/token", "ratio"),
        (
            (name, *_cells(np.array(values[1:]), peer))
            for name, values in results.items()
        ),
    )


if __name__ == "__main__":
    main()
