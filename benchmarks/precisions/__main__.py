# SPDX-License-Identifier: Apache-2.0
"""What the gateway, with no option, says of real engines in several precisions.

The rows of llama.cpp and the cheats need `llama-server` and `llama-quantize` on the
path. conda-forge's build has both, but a build for your own CPU is far quicker.
Weights and true errors are kept in --cache, with what each row's last gateway said.
"""

import argparse
import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from benchmarks.cheats.recordings import cached
from benchmarks.precisions.cheats import CHEATS, Cheat, proxy
from benchmarks.precisions.engines import ENGINES, REFERENCE
from benchmarks.precisions.purchase import ACCUSED, Plan, Reading, buy
from benchmarks.precisions.true_error import gap_errors
from benchmarks.tables import print_table
from tests.support.servers import Server

HEADER = (
    *("Provider", "Gives", "Final state", "Ever `ok`"),
    *("Greedy tokens until it", "App's tokens until it", "App's tokens in all"),
    *("Estimate (interval)", "True error"),
)
_GIVES = {True: "logprobs", False: "text"}


@dataclass
class Bench:
    cache: Path
    reference: Server
    fewest: int
    most: int
    repeats: int

    def rows(self, names: list[str]) -> Iterator[tuple]:
        for name in names:
            if name in ENGINES:
                yield from self._engine(name)
        if cheats := [name for name in names if name in CHEATS]:
            yield from self._cheats(cheats)

    def _engine(self, name: str) -> Iterator[tuple]:
        plan = Plan(("ok", *ACCUSED), self.fewest, self.most)
        with ENGINES[name].serve(self.cache) as server:
            measure = partial(gap_errors, server, self.reference)
            errors = cached(self.cache, f"errors of {name}", measure)
            truth = f"{math.sqrt(fmean(error**2 for error in errors)):.2f}"
            yield from self._purchases(name, server, plan, truth)

    def _cheats(self, names: list[str]) -> Iterator[tuple]:
        plan = Plan(ACCUSED, self.fewest, self.most)
        with (
            ENGINES["llama-q4_0"].serve(self.cache) as copy,
            ENGINES["llama-f16"].serve(self.cache) as real,
        ):
            cheat = Cheat(copy, real, self.reference)
            for name in names:
                with proxy(partial(CHEATS[name], cheat), real) as server:
                    yield from self._purchases(name, server, plan)

    def _purchases(
        self, name: str, server: Server, plan: Plan, truth: str = ""
    ) -> Iterator[tuple]:
        def row(logprobs: bool) -> tuple:
            readings = buy(server, self.reference, logprobs, plan)
            log = self.cache / f"readings of {name}, {_GIVES[logprobs]}.json"
            log.write_text(json.dumps([asdict(reading) for reading in readings]))
            return name, _GIVES[logprobs], *_summary(readings), truth

        # Each has its own gateway. Together, they share the engine's batches.
        with ThreadPoolExecutor() as pool:
            for _ in range(self.repeats):
                yield from pool.map(row, [True] if name == "forged" else _GIVES)


def _summary(readings: list[Reading]) -> tuple:
    last = readings[-1]
    # For a fraud, the tokens are those until it was first accused.
    alike = ACCUSED if last.state in ACCUSED else (last.state,)
    first = next(reading for reading in readings if reading.state in alike)
    until = last if last.state == "unchecked" else first
    while_ok = sum(
        after.app_tokens - before.app_tokens
        for before, after in pairwise(readings)
        if before.state == "ok"
    )
    ever_ok = any(reading.state == "ok" for reading in readings)
    error = last.provider["error_nats"]
    return (
        f"`{last.state}`",
        f"for {while_ok:,} of the app's tokens" if ever_ok else "no",
        *(f"{n:,}" for n in (until.greedy_tokens, until.app_tokens, last.app_tokens)),
        "{estimate:.2f} ({low:.2f} to {high:.2f})".format(**error) if error else "none",
    )


def main() -> None:
    known = [*ENGINES, *CHEATS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", default=["*"], help=f"Patterns of: {', '.join(known)}."
    )
    parser.add_argument("--cache", type=Path, default=Path("build/precisions"))
    parser.add_argument("--fewest", type=int, default=6, help="Answers to the app.")
    parser.add_argument("--most", type=int, default=60, help="Answers to the app.")
    parser.add_argument("--repeats", type=int, default=1, help="Of each row.")
    args = parser.parse_args()
    for pattern in args.rows:
        if not any(fnmatch(name, pattern) for name in known):
            parser.error(f"No row matches {pattern}.")
    names = [name for name in known if any(fnmatch(name, p) for p in args.rows)]
    args.cache.mkdir(parents=True, exist_ok=True)
    with REFERENCE.serve(args.cache) as reference:
        bench = Bench(args.cache, reference, args.fewest, args.most, args.repeats)
        print_table(HEADER, bench.rows(names))


if __name__ == "__main__":
    main()
