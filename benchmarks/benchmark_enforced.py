# SPDX-License-Identifier: Apache-2.0
"""A Gonka node's replay of an answer, against generating that answer."""

import argparse
import time
from statistics import median

from benchmarks.tables import print_table
from tests.support import gonka_node as node
from tests.support.servers import serve
from tests.support.traffic import Json


def _differences(first: list[Json], second: list[Json]) -> list[float]:
    return [
        abs(a["logprob"] - b["logprob"])
        for pair in zip(first, second, strict=True)
        for a, b in zip(*(position["top_logprobs"] for position in pair), strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    request = {
        "messages": [{"role": "user", "content": "Write a long story about a fox."}],
        **{"max_tokens": args.tokens, "ignore_eos": True, "stream": True, "top_k": 40},
    }
    rows = []
    with serve(env={"VLLM_GONKA_WIRE": "1"}) as server:
        for mode in "raw_logprobs", "processed_logprobs":
            samples, errors = [], []
            for seed in range(args.rounds):
                sent = node.as_sent(request | {"seed": seed}, mode)
                start = time.perf_counter()
                decoded = node.positions_of(node.execute(server, sent))
                middle = time.perf_counter()
                replayed = node.execute(server, node.enforcing(sent, decoded))
                generating, replaying = middle - start, time.perf_counter() - middle
                samples.append((generating, replaying, replaying / generating))
                errors += _differences(decoded, node.positions_of(replayed))
            medians = (f"{median(column):.3f}" for column in zip(*samples, strict=True))
            rows.append([f"`{mode}`", *medians, f"{max(errors):.1e}"])
    header = "Mode", "Generating, s", "Replaying, s", "Ratio", "Largest logprob error"
    print_table(header, rows)


if __name__ == "__main__":
    main()
