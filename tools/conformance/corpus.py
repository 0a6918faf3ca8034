# SPDX-License-Identifier: Apache-2.0
"""A million generated positions that every implementation must draw alike.

The generator uses only 64-bit integers and string formatting, so it ports to any
language. Position i is drawn with the seed string "corpus|{i}". The digest is the
SHA-256 of one line per position: the drawn token, then " {token}:{weight}" for each
kept token in order, then a newline.

    python -m tools.conformance.corpus [--count N] [--native]
"""

import argparse
import hashlib
from collections.abc import Callable, Iterable, Iterator

from vllm.v1.sample.deterministic_utils import (
    TAIL,
    DrawRule,
    Sha256CounterRNG,
    logprobs_to_weights,
    position_seed,
    sample_categorical_weights,
)
from vllm.v1.sample.exact_draw import core

BASE_SEED = "corpus"
FULL_COUNT = 1_000_000
_BATCH_SIZE = 5000
_MASK = 2**64 - 1

Position = tuple[dict[str, str], DrawRule]
Outcome = tuple[str, dict[str, int]]


class SplitMix64:
    def __init__(self, state: int) -> None:
        self._state = state

    def below(self, n: int) -> int:
        z = self._state = (self._state + 0x9E3779B97F4A7C15) & _MASK
        z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & _MASK
        return (z ^ (z >> 31)) % n


def generate(index: int) -> Position:
    """Calls of `below` happen in reading order, and only in the branch taken."""
    below = SplitMix64(index << 32).below

    size = below(1000)
    if size < 2:
        count = 256
    elif size < 30:
        count = 64
    elif size < 100:
        count = 20
    else:
        count = 1 + below(8)

    style = below(8)
    logprobs: dict[str, str] = {}
    token = 0
    for _ in range(count):
        # Steps of every size give ids whose string order is not their numeric order.
        digits = below(6)
        token += below(10**digits)
        rare = below(64)
        if rare == 0 and logprobs:
            value = "-inf"
        elif rare == 1:
            value = "-9999.0"
        elif style == 0:  # bfloat16 steps: many ties
            value = f"-{125 * below(24)}e-3"
        elif style == 1:  # as long as a float's repr
            value = f"-{below(12)}.{below(10**16):016d}"
        elif style == 2:  # every magnitude
            value = f"-{below(10**11)}e-{6 + below(18)}"
        elif style == 3:  # nearly flat
            value = f"-2.{below(2000):06d}"
        else:  # what our executor lists
            value = f"-{below(3 * style - 10)}.{below(10**6):06d}"
        logprobs[str(token)] = value
        token += 1
    if count < 256 and below(4) == 0:
        logprobs[TAIL] = f"{below(8 * 10**6) - 6 * 10**6}e-6"

    kind = below(8)
    if kind < 2:
        temperature = "1.0"
    elif kind == 2:
        temperature = f"{below(2)}.{10**15 + below(9 * 10**15)}"
    else:
        temperature = f"{1 + below(200)}e-2"
    top_p = top_k = min_p = None
    if below(2) == 0:
        top_p = f"{1 + below(100)}e-2"
    if below(2) == 0:
        top_k = 1 + below(count + 1)
    if below(4) == 0:
        min_p = f"{below(101)}e-{2 + below(3)}"
    return logprobs, DrawRule(temperature, top_p, top_k, min_p)


def decimal_outcomes(count: int) -> Iterator[Outcome]:
    for index in range(count):
        logprobs, rule = generate(index)
        weights = logprobs_to_weights(
            logprobs, rule.temperature, rule.top_p, rule.top_k, rule.min_p
        )
        rng = Sha256CounterRNG.from_seed_string(position_seed(BASE_SEED, index))
        drawn = sample_categorical_weights(list(weights.values()), rng)
        yield list(weights)[drawn], weights


def native_outcomes(
    count: int, draw_packed: Callable[..., tuple[bytes, bytes]] | None = None
) -> Iterator[Outcome]:
    """`draw_packed` stands in for the CPU's function of that name."""
    for first in range(0, count, _BATCH_SIZE):
        batch = [generate(i) for i in range(first, min(first + _BATCH_SIZE, count))]
        lists = tuple(logprobs for logprobs, _ in batch)
        rules = tuple((r.temperature, r.top_p, r.top_k, r.min_p) for _, r in batch)
        results = (draw_packed or core.draw_packed)(
            *core.pack(lists, rules, True), BASE_SEED.encode(), first
        )
        drawn, weights = (iter(memoryview(array).cast("i")) for array in results)
        for logprobs, index in zip(lists, drawn, strict=True):
            if index < 0:
                raise RuntimeError(f"the native core declined {logprobs}")
            pairs = sorted(zip(logprobs, weights, strict=False))
            yield list(logprobs)[index], {t: w for t, w in pairs if w >= 0}


def digest(outcomes: Iterable[Outcome]) -> str:
    sha = hashlib.sha256()
    for token, weights in outcomes:
        kept = "".join(f" {t}:{weight}" for t, weight in weights.items())
        sha.update(f"{token}{kept}\n".encode())
    return sha.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the corpus's digest.")
    parser.add_argument("--count", type=int, default=FULL_COUNT)
    parser.add_argument("--native", action="store_true", help="instead of decimal")
    args = parser.parse_args()
    if args.native and core is None:
        parser.error("the native core is not built")
    print(digest((native_outcomes if args.native else decimal_outcomes)(args.count)))


if __name__ == "__main__":
    main()
