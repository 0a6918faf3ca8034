# SPDX-License-Identifier: Apache-2.0
"""Replay many real positions from seeded random requests, and watch memory."""

import argparse
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.tables import print_table
from tests.support.servers import Server, serve
from tests.support.traffic import Json, chat_request, random_sampling

_ROUND = 96
# Memory may grow by this much after the first third, while caches fill.
_ALLOWED_GROWTH = 0.03


def random_request(rng: random.Random) -> Json:
    extras: tuple[Json, ...] = (
        {},
        {"stream": True},
        {"stream": True, "stop": ["the end", "ing t"]},
        {"logit_bias": {"260": -2}, "min_tokens": 1},
        {"bad_words": ["the", "of a"]},
        {"logprobs": True, "top_logprobs": 3},
    )
    fields = random_sampling(rng) | rng.choice(extras)
    return chat_request(rng, **fields, max_tokens=rng.randint(1, 128))


def check(server: Server, request: Json) -> Json:
    """Stage 1 for every answer, and Stage 2 for one in eight."""
    stages = ["replay"] + ["distance"] * (request["seed"] % 8 == 0)
    return server.validate(request, server.chat(request), stages=stages)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--positions", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rng = random.Random(args.seed)
    verdicts: Counter[str] = Counter()
    replayed, history = 0, []
    # A small cache, because its pages count as memory only once they are used.
    with (
        serve("--kv-cache-memory-bytes", "400M") as server,
        ThreadPoolExecutor(32) as pool,
    ):
        while replayed < args.positions:
            batch = [random_request(rng) for _ in range(_ROUND)]
            results = pool.map(partial(check, server), batch)
            for request, result in zip(batch, results, strict=True):
                verdicts[result["verdict"]] += 1
                replayed += result["replay"]["n_honest"] if result["replay"] else 0
                if result["verdict"] != "honest":
                    print(request, result, file=sys.stderr)
            api, *engine = (p.memory_info().rss >> 20 for p in server.processes())
            history.append((replayed, api, sum(engine)))
            print(f"{replayed} positions ...", file=sys.stderr, flush=True)

    print_table(("positions", "API server, MiB", "engine, MiB"), history)
    growth = sum(history[-1][1:]) / sum(history[len(history) // 3][1:]) - 1
    print(f"{dict(verdicts)}; memory grew by {growth:.1%} after the first third")
    return int(verdicts.keys() != {"honest"} or growth > _ALLOWED_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
