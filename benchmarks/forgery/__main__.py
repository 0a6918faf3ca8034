# SPDX-License-Identifier: Apache-2.0
"""Sets the judge beside Gonka's tape and its similarity, on the same answers.

The judge gets only what `vllm-audit tap` sees, and keeps the ledgers that it keeps.
"""

import argparse
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np

from benchmarks.forgery import peers
from benchmarks.forgery.texts import HONEST, Texts, recordings
from benchmarks.scoreboard.peers import fails_the_tape
from benchmarks.tables import print_table
from tests.support.cheats.noise import RECORDED_NATS
from tests.support.gonka_fleet import SAMPLING, Node, Text, replay_alone, without
from vllm_verify.cli.check.tally import ExecutorTotals, Tally
from vllm_verify.cli.outcomes import Checked
from vllm_verify.cli.processes import Task
from vllm_verify.evidence.ledger import State
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.saved.executors import Executor
from vllm_verify.saved.records import Place, record_reader, unread
from vllm_verify.saved.splitting import Piece
from vllm_verify.wire.bare_jobs import BareJob

_WRONG_SEED = "A wrong seed"
# The answers of one executor, and the honest executors that are judged before it.
_DAY, _FLEET = 32, 5
_SAMPLERS = None, "v1-cuda"
_OPTIONS = argparse.Namespace(
    false_fraud_bound=1e-6, allowed_unverifiable=0.05, trusted=[], precision=None
)


class Answer(NamedTuple):
    is_off: np.ndarray
    fails_similarity: bool
    judged: dict[str | None, Checked]
    """By the sampler that was named."""


Day = Sequence[Answer]


@dataclass
class Scene:
    nats: float
    is_stated: bool
    rng: np.random.Generator

    def day(self, texts: list[Text], follows_seed: bool = True) -> Day:
        node = Node(self.nats, follows_seed, forges=False)
        picked = self.rng.choice(len(texts), _DAY, replace=False)
        return [self._answer(node.pair(texts[each], self.rng)) for each in picked]

    def _answer(self, record: dict[str, Any]) -> Answer:
        seen = replay_alone(record if self.is_stated else without(record, *SAMPLING))
        results = {sampler: judged(seen, sampler) for sampler in _SAMPLERS}
        fails = peers.fails_the_similarity(record)
        return Answer(peers.off_the_winner(record), fails, results)


def judged(record: dict[str, Any], sampler: str | None) -> Checked:
    read = record_reader(BareJob, sampler=sampler)
    found = unread(Place("day"), Piece(0, json.dumps(record)), read)
    outcome = Task(PRODUCTION, None, False)(found)
    assert isinstance(outcome, Checked), outcome
    return outcome


def ledgers(day: Day, fleet: list[Day], sampler: str | None) -> Iterator[Any]:
    """The executor's totals after each of its answers."""
    tally = Tally(_OPTIONS, offline=False, is_fleet=True)
    for number, own in enumerate([*fleet, day]):
        executor = Executor(str(number), "label")
        for answer in own:
            checked = answer.judged[sampler]
            tally.add(
                replace(checked, record=replace(checked.record, executor=executor))
            )
            if own is day:
                tally.redraw_lines()
                yield next(t for t in tally.by_executor() if t.executor == executor)
    tally.close()


def is_flagged(totals: ExecutorTotals) -> bool:
    is_clear = totals.ledger.state in (State.OK, State.NOT_FLAGGED)
    return totals.off_seed.is_raised or not is_clear


def flags(day: Day, fleet: list[Day]) -> list[list[bool]]:
    """For each check, whether it flags the executor at each answer."""
    named = [
        (is_flagged(totals), totals.ledger.state is State.FRAUD)
        for totals in ledgers(day, fleet, "v1-cuda")
    ]
    return [
        [fails_the_tape(answer.is_off) for answer in day],
        [answer.fails_similarity for answer in day],
        [is_flagged(totals) for totals in ledgers(day, fleet, None)],
        *map(list, zip(*named, strict=True)),
    ]


def tokens_to_flag(days: list[Day], flagged: Sequence[list[bool]]) -> str:
    counts = [
        sum(len(answer.is_off) for answer in day[: own.index(True) + 1])
        if any(own)
        else math.inf
        for day, own in zip(days, flagged, strict=True)
    ]
    return "-" if (middle := median(counts)) == math.inf else f"{middle:,.0f}"


def false_alarms(days: list[Day], flagged: Sequence[list[bool]]) -> str:
    share = fmean(each for own in flagged for each in own)
    return f"{sum(map(any, flagged))} of {len(days)} ({share:.1%})"


def rows(scene: Scene, models: dict[str, Texts], args: argparse.Namespace) -> Iterator:
    def row(name: str, days: list[Day], fleet: list[Day], cell: Callable) -> list:
        off = np.concatenate([answer.is_off for day in days for answer in day]).mean()
        by_check = zip(*(flags(day, fleet) for day in days), strict=True)
        cells = (cell(days, own) for own in by_check)
        return [
            scene.nats,
            "yes" if scene.is_stated else "no",
            name,
            f"{off:.0%}",
            *cells,
        ]

    for model, texts in models.items():
        honest = texts[HONEST]
        fleet = [scene.day(honest) for _ in range(_FLEET)]
        days = [scene.day(honest) for _ in range(args.honest)]
        yield row(f"{HONEST}, {model}", days, fleet, false_alarms)
        cheats = {name: (own, True) for name, own in texts.items() if name != HONEST}
        if "int4" in cheats:
            cheats = {_WRONG_SEED: (honest, False)} | cheats
        for name, how in cheats.items():
            days = [scene.day(*how) for _ in range(args.cheats)]
            yield row(name, days, fleet, tokens_to_flag)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.forgery", description=__doc__
    )
    parser.add_argument("--cache", type=Path, default=Path("build/cheats"))
    parser.add_argument("--honest", type=int, default=15, help="executors in a row")
    parser.add_argument("--cheats", type=int, default=5, help="executors in a row")
    parser.add_argument("--noise", type=float, nargs="+", default=[0.35, RECORDED_NATS])
    args = parser.parse_args()
    models = recordings(args.cache)
    scenes = (
        Scene(nats, is_stated, np.random.default_rng([round(100 * nats), is_stated]))
        for nats in args.noise
        for is_stated in (True, False)
    )
    header = "Noise", "Stated", "Executor", "Off the winner", "Tape", "Similarity"
    ours = "No option", "`--sampler`", "`--sampler`, to `fraud`"
    print_table((*header, *ours), (r for s in scenes for r in rows(s, models, args)))


if __name__ == "__main__":
    main()
