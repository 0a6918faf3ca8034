# SPDX-License-Identifier: Apache-2.0
"""The tokens until a node that ignores its seed is convicted, on real answers' lists.

Each FILE is in the form of tests/verify/fixtures/seeded.jsonl.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np

from benchmarks.forgery.__main__ import judged
from benchmarks.tables import print_table
from tests.support.gonka_fleet import SAMPLING, replay_alone, without
from tests.support.real_answers import ignoring_the_seed, read_answers
from vllm_verify.evidence.ledger import Ledger

_MODELS = "MiniMax", "Kimi"
_LEFT_OUT = {"All stated": (), "No filters": ("top_p", "top_k"), "Nothing": SAMPLING}
_MOST_TOKENS, _TARGET = 2048, 512

Answers = list[dict[str, Any]]


def joined(answers: Answers, count: int, rng: np.random.Generator) -> Answers:
    """Longer answers, each with the lists of so many real ones."""
    picks = rng.integers(len(answers), size=(200, count))
    return [
        answers[0] | {"positions": [p for i in own for p in answers[i]["positions"]]}
        for own in picks
    ]


def tokens_to_convict(records: Iterator[dict], left_out: Any) -> float:
    ledger, tokens = Ledger(), 0
    while tokens < _MOST_TOKENS:
        record = next(records)
        tokens += record["response"]["usage"]["completion_tokens"]
        ledger.add(judged(replay_alone(without(record, *left_out)), "v1-cuda").result)
        if ledger.evidence_convicts:
            return tokens
    return math.inf


def cell(answers: Answers, left_out: Any, nodes: int) -> str:
    records = ignoring_the_seed(answers, np.random.default_rng(1))
    counts = [tokens_to_convict(records, left_out) for _ in range(nodes)]
    middle, in_time = median_low(counts), sum(count <= _TARGET for count in counts)
    return f"{'-' if middle == math.inf else f'{middle:,}'} ({in_time} of {nodes})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE")
    parser.add_argument("--nodes", type=int, default=20)
    args, rng = parser.parse_args(), np.random.default_rng(1)
    answers = [answer for path in args.files for answer in read_answers(path)]

    def row(model: str, count: int) -> list[object]:
        own = joined([each for each in answers if model in each["model"]], count, rng)
        cells = (cell(own, left_out, args.nodes) for left_out in _LEFT_OUT.values())
        return [model, 64 * count, *cells]

    rows = (row(model, count) for model in _MODELS for count in (4, 1))
    print_table(("Model", "Longest answer", *_LEFT_OUT), rows)


if __name__ == "__main__":
    main()
