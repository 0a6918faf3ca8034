# SPDX-License-Identifier: Apache-2.0
"""Run every executor against Stage 2, and print the tables of docs/stage2.md.

About 90 minutes of one core. Answers are kept in --cache, so a second run, with
other scores or another policy, takes minutes.
"""

import argparse
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from benchmarks.cheats import report
from benchmarks.cheats.honest import REAL_MODEL, Pair, honest_pairs, real_server
from tests.support.cheats import executors
from tests.support.cheats.executors import make_jobs
from tests.support.cheats.forgeries import as_response
from tests.support.cheats.models import Model
from tests.support.cheats.trial import Trial
from tests.support.servers import SMALL_MODEL
from tests.support.traffic import COMMON_SAMPLING, Json
from vllm.validation.distance.evidence import judge
from vllm.validation.distance.policy import DEFAULT_POLICY
from vllm.validation.result import PositionScores

T = TypeVar("T")

# name -> (dtype, answers, longest, requests at once)
HONEST = {
    "float32, batch 32": ("float32", 130, 512, 32),
    "float32, batch 1": ("float32", 20, 48, 1),
    "bfloat16, batch 32": ("bfloat16", 160, 512, 32),
}
SAMPLED = COMMON_SAMPLING[1:]
model = cache(Model)


def batches() -> Iterator[tuple[str, Callable[[], Iterable[Trial]]]]:
    real, small = partial(model, REAL_MODEL), partial(model, SMALL_MODEL)

    def cheaper(name: str, seed: str, count: int, bits: int | None) -> Iterator[Trial]:
        cheap = model(REAL_MODEL, bits) if bits else small()
        jobs = make_jobs(seed, count)
        trials = executors.other_model(name, cheap, real(), jobs, bits != 8)
        return (t for t in trials if bits != 8 or t.executor == name)

    def with_real(run: Callable, seed: str, count: int, sampling: tuple) -> Iterator:
        return run(real(), make_jobs(seed, count, sampling))

    for part in range(3):
        for name, bits in ("smaller model", None), ("int4", 4):
            seed = f"{name}, part {part}"
            yield seed, partial(cheaper, name, seed, 36, bits)
        seed = f"resold, part {part}"
        yield seed, partial(with_real, executors.other_inference, seed, 35, SAMPLED)
    yield "int8", partial(cheaper, "int8", "int8", 48, 8)
    for run, sampling in (
        (executors.other_temperature, SAMPLED),
        (executors.other_prompt, COMMON_SAMPLING),
        (executors.chosen_tail, ({"temperature": 1.0},)),
        (executors.inserted_tokens, COMMON_SAMPLING),
        (executors.loop, COMMON_SAMPLING),
    ):
        yield run.__name__, partial(with_real, run, run.__name__, 30, sampling)
    yield (
        "ending",
        lambda: executors.honest_then_not(real(), small(), make_jobs("e", 30)),
    )


def cached(folder: Path, name: str, make: Callable[[], Iterable[T]]) -> list[T]:
    path = folder / f"{name}.pickle"
    if not path.exists():
        print(f"Making {name} ...", file=sys.stderr, flush=True)
        path.write_bytes(pickle.dumps(list(make())))
    return pickle.loads(path.read_bytes())


def generate_honest(name: str) -> list[Pair]:
    dtype, count, longest, at_once = HONEST[name]
    with real_server(dtype) as server:
        return honest_pairs(server, name, count, longest, at_once)


def validate_on_server(pairs: list[Pair]) -> list[Json]:
    with real_server("float32") as server:
        requests, responses = zip(*pairs, strict=True)
        return server.validate_all(requests, responses, per_position=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path("build/cheats"))
    parser.add_argument("--plot", type=Path, default=Path("docs/detection.png"))
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    keep = partial(cached, args.cache)

    trials: dict[str, list[Trial]] = defaultdict(list)
    for name, make in batches():
        for trial in keep(name, make):
            trials[trial.executor].append(trial)
    model.cache_clear()
    scores = {name: [t.scores() for t in group] for name, group in trials.items()}

    # Honest answers all go through the endpoint. Two of each cheat do too, to show
    # that scoring them outside the engine changes no verdict.
    pairs = [(n, p) for n in HONEST for p in keep(n, partial(generate_honest, n))]
    samples = [(name, i) for name in trials for i in (0, 1)]
    sampled = [trials[name][index] for name, index in samples]
    sent = [pair for _, pair in pairs]
    sent += [(t.job.request, as_response(t.job, t.positions)) for t in sampled]
    results = keep("endpoint", partial(validate_on_server, sent))

    honest: dict[str, list[PositionScores]] = defaultdict(list)
    for (name, _), result in zip(pairs, results, strict=False):
        if result["distance"] is None:
            sys.exit(f"An honest answer did not reach Stage 2: {result}")
        honest[name].append(PositionScores(**result["distance"]["positions"]))
    agreed = sum(
        judge(scores[name][index], DEFAULT_POLICY).verdict == result["verdict"]
        for (name, index), result in zip(samples, results[len(pairs) :], strict=True)
    )
    print(f"The endpoint agrees on {agreed} of {len(samples)} sampled answers.\n")
    report.print_verdicts(honest | scores)
    report.print_detection_by_length(scores)
    report.print_both_gaps(trials)
    report.print_int8_pooling(honest, scores["int8"])
    report.plot(scores, args.plot)


if __name__ == "__main__":
    main()
