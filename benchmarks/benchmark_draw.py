# SPDX-License-Identifier: Apache-2.0
"""The native draw beside `decimal`, in CPU time per position.

python -m benchmarks.benchmark_draw
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from vllm.entrypoints.openai.validation_sampling import verify_sequence
from vllm.v1.sample.deterministic_utils import (
    DrawRule,
    Sha256CounterRNG,
    decimal_sample_from_logprobs,
    position_seed,
)
from vllm.v1.sample.exact_draw import NATIVE, core, draw_tokens

BASE_SEED = "5e" * 32
RULE = DrawRule("0.7", "0.95", 64)
RULE_FIELDS = (RULE.temperature, RULE.top_p, RULE.top_k, RULE.min_p)


class Reported(NamedTuple):
    token: str
    logprobs: dict[str, Any]


def honest_answer(length: int, entries: int, floats: bool = False) -> list[Reported]:
    rng = random.Random(entries)
    lists = []
    for _ in range(min(length, 2000)):
        ids = map(str, rng.sample(range(152_000), entries))
        values = sorted(
            (-8 * rng.random() ** 0.5 for _ in range(entries)), reverse=True
        )
        listed = values if floats else [f"{value:.6f}" for value in values]
        lists.append(dict(zip(ids, listed, strict=True)))
    lists = [lists[i % len(lists)] for i in range(length)]
    tokens = draw_tokens(lists, RULE, BASE_SEED, 0, allow_tail=False)
    return [Reported(str(t), listed) for t, listed in zip(tokens, lists, strict=True)]


def draw_with_decimal(answer: list[Reported]) -> None:
    for position, (_, logprobs) in enumerate(answer):
        rng = Sha256CounterRNG.from_seed_string(position_seed(BASE_SEED, position))
        decimal_sample_from_logprobs(logprobs, rng, *RULE_FIELDS)


def verify(answer: list[Reported], native: bool) -> None:
    result = verify_sequence(answer, BASE_SEED, *RULE_FIELDS, native=native)
    if result.n_honest != len(answer):
        raise RuntimeError(f"the replay failed: {result}")


def best_microseconds(
    rounds: int, *peers: tuple[Callable[[], object], int]
) -> list[float]:
    """Each peer is a function and its number of positions. They take turns."""
    best = [float("inf")] * len(peers)
    for _ in range(rounds):
        for index, (run, positions) in enumerate(peers):
            start = time.process_time()
            run()
            elapsed = time.process_time() - start
            best[index] = min(best[index], elapsed / positions * 1e6)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    if not NATIVE:
        parser.error("the native core is not built")

    print(f"{'µs per position':36}{'decimal':>9}{'native':>9}{'ratio':>7}")
    for entries, floats in (
        (5, False),
        (20, False),
        (64, False),
        (64, True),
        (256, False),
    ):
        answer = honest_answer(2000, entries, floats)
        few = answer[: 6400 // entries]
        lists = tuple(reported.logprobs for reported in answer)
        packed = core.pack(lists, (RULE_FIELDS,) * len(lists), False)
        times = best_microseconds(
            rounds,
            (partial(draw_with_decimal, few), len(few)),
            (partial(core.draw_packed, *packed, BASE_SEED.encode(), 0), len(answer)),
            (partial(verify, few, False), len(few)),
            (partial(verify, answer, True), len(answer)),
        )
        for name, (slow, fast) in ("core", times[:2]), ("verify_sequence", times[2:]):
            label = f"{name}, {entries} {'floats' if floats else 'strings'}"
            print(f"{label:36}{slow:9.1f}{fast:9.2f}{slow / fast:6.0f}x")

    answer = honest_answer(100_000, 64)
    lengths = 1_000, 10_000, 100_000
    peers = [(partial(verify, answer[:length], True), length) for length in lengths]
    for length, each in zip(lengths, best_microseconds(2, *peers), strict=True):
        print(f"{f'verify_sequence, {length} positions':45}{each:9.2f}")


if __name__ == "__main__":
    main()
