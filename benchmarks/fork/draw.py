# SPDX-License-Identifier: Apache-2.0
"""`verify_sequence` with the native core and with `decimal`, from Python dicts."""

import random
import time
import timeit

from benchmarks.tables import print_table
from vllm.entrypoints.openai.validation_sampling import verify_sequence
from vllm.v1.sample.deterministic_utils import DrawRule
from vllm.v1.sample.exact_draw import NATIVE, draw_tokens
from vllm.validation.wire.positions import Position

_BASE_SEED = "5e" * 32
_RULE = DrawRule("0.7", "0.95", 64)
_LENGTH = 200


def honest_answer(entries: int) -> list[Position]:
    rng = random.Random(entries)
    lists = [
        {
            str(token): f"{-8 * rng.random() ** 0.5:.6f}"
            for token in rng.sample(range(152_000), entries)
        }
        for _ in range(_LENGTH)
    ]
    tokens = draw_tokens(lists, _RULE, _BASE_SEED, 0, allow_tail=False)
    return list(map(Position, map(str, tokens), lists))


def microseconds(answer: list[Position], native: bool, rounds: int) -> float:
    def verify() -> None:
        result = verify_sequence(answer, _BASE_SEED, **vars(_RULE), native=native)
        if result.n_honest != len(answer):
            raise RuntimeError(f"The replay failed: {result}")

    times = timeit.repeat(verify, timer=time.process_time, repeat=rounds, number=1)
    return min(times) / len(answer) * 1e6


def run(rounds: int) -> None:
    if not NATIVE:
        raise SystemExit("The native core is not built.")
    rows = []
    for entries in 5, 20, 64, 256:
        answer = honest_answer(entries)
        slow, fast = (microseconds(answer, native, rounds) for native in (False, True))
        rows.append((entries, f"{slow:.0f}", f"{fast:.1f}", f"{slow / fast:.0f}"))
    print_table(("entries", "`decimal`, µs a position", "native", "ratio"), rows)
