# SPDX-License-Identifier: Apache-2.0
"""The tokens that `probe` needs with a reference that only chats, and its false alarms.

It needs llama.cpp on the path, as the scoreboard does. The table `peers` also
needs `pip install --no-deps token-difr model-equality-testing`, and matplotlib.
"""

import argparse
import asyncio
import itertools
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.probe.recordings import CHEAT, HONEST, SMALLER, Recordings
from benchmarks.probe.replayed import Outcome, probe, replay, with_noise
from benchmarks.tables import print_table
from tests.support.servers import Json

_GIVES = {False: "text", True: "logprobs"}
_HEADER = "Gives", "`ok`", "`suspect`", "`unchecked`", "Median tokens", "Nine in ten"
_NOISES = (0.35, False, 16), (0.97, False, 16), (0.35, True, 16), (0.35, True, 8)


@contextmanager
def _asking(questions: list[Json], seed: int) -> Iterator[None]:
    """The recorded prompts, in a new order, in place of fresh ones."""
    order = itertools.cycle(random.Random(seed).sample(questions, len(questions)))
    with (
        mock.patch("vllm_verify.references.chat.live.make_question", order.__next__),
        mock.patch("vllm_audit.probing.questions.make_question", order.__next__),
    ):
        yield


def _cells(logprobs: bool, outcomes: list[Outcome]) -> tuple:
    states, tokens = zip(*outcomes, strict=True)
    counts = map(Counter(states).__getitem__, ("ok", "suspect", "unchecked"))
    return (
        _GIVES[logprobs],
        *counts,
        *np.quantile(tokens, (0.5, 0.9)).round().astype(int),
    )


def of_engines(recordings: Recordings, runs: int) -> None:
    def row(engine: str, logprobs: bool) -> tuple:
        questions, outcomes = recordings.questions, []
        servers = [
            replay(questions, recordings.greedy(e)) for e in ("reference", engine)
        ]
        for seed in range(runs):
            with _asking(questions, seed):
                outcomes.append(asyncio.run(probe(servers[0], servers[1], logprobs)))
        return engine, *_cells(logprobs, outcomes)

    rows = itertools.product((*HONEST, CHEAT, SMALLER), _GIVES)
    print_table(("Provider", *_HEADER), itertools.starmap(row, rows))


def of_noise(recordings: Recordings, runs: int) -> None:
    questions = recordings.questions
    real = replay(questions, recordings.greedy("reference"))

    def row(noise: tuple[float, bool, int], logprobs: bool) -> tuple:
        (nats, repeats, precision), outcomes = noise, []
        for seed in range(runs):
            trusted, own = (
                with_noise(real, nats, 2 * seed + n, repeats) for n in (0, 1)
            )
            with _asking(questions, seed):
                outcomes.append(asyncio.run(probe(trusted, own, logprobs, precision)))
        return *noise, *_cells(logprobs, outcomes)

    rows = itertools.product(_NOISES, _GIVES)
    header = "Honest noise", "It repeats itself", "`--precision`", *_HEADER
    print_table(header, itertools.starmap(row, rows))


def of_peers(recordings: Recordings, _: int) -> None:
    from benchmarks.probe import peers

    def rows() -> Iterator[tuple]:
        for score, honest in itertools.product(("match rate", "margin"), HONEST):
            name = f"token-difr by {score}, with its threshold from {honest}"
            yield name, *peers.tokens_of_difr(recordings, honest, score)
        yield "model-equality-testing", *peers.tokens_of_equality_test(recordings)

    print_table(("Tool", "Tokens to tell half the time", "Nine times in ten"), rows())


def main() -> None:
    tables = {"engines": of_engines, "noise": of_noise, "peers": of_peers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--table", choices=tables, action="append", help="Default: all."
    )
    parser.add_argument("--cache", type=Path, default=Path("build/scoreboard"))
    parser.add_argument("--runs", type=int, default=100, help="For each row.")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    for name in args.table or tables:
        tables[name](Recordings(args.cache), args.runs)


if __name__ == "__main__":
    main()
