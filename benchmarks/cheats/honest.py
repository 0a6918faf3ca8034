# SPDX-License-Identifier: Apache-2.0
"""Honest executors: real servers, on traffic of every length and kind."""

import random
from contextlib import AbstractContextManager

from tests.support.servers import Server, serve
from tests.support.traffic import COMMON_SAMPLING, Json, chat_request, random_sampling

REAL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Pair = tuple[Json, Json]


def real_server(dtype: str) -> AbstractContextManager[Server]:
    return serve("--dtype", dtype, "--kv-cache-memory-bytes", "2G", model=REAL_MODEL)


def honest_pairs(
    server: Server, seed: str, count: int, longest: int = 512, at_once: int = 32
) -> list[Pair]:
    """Lengths are spaced evenly in their logarithm. A third of the requests take
    random parameters, the extremes included."""
    rng = random.Random(seed)
    batch = []
    for index in range(count):
        common = rng.random() < 2 / 3
        batch.append(
            chat_request(
                rng,
                **rng.choice(COMMON_SAMPLING) if common else random_sampling(rng),
                max_tokens=round(longest ** (1 - index / (count - 1))),
                ignore_eos=index % 3 == 0,
            )
        )
    return list(zip(batch, server.chat_all(batch, at_once), strict=True))
