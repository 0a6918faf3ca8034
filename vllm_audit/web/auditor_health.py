# SPDX-License-Identifier: Apache-2.0
"""Whether the auditor itself is doing its job."""

import time
from collections.abc import Iterator
from typing import NamedTuple, Self

from vllm_audit.config.settings import Config
from vllm_audit.standing.summary import Summary
from vllm_audit.standing.validator_advice import NO_JUDGE
from vllm_audit.standing.validator_health import Health, why_waiting
from vllm_audit.store.backlog import fullness
from vllm_audit.store.standings import Overview
from vllm_verify.wire.shapes import Json

_BEHIND_SECONDS = 600


class Problem(NamedTuple):
    sentence: str
    next_step: str
    stops_all: bool = False


class AuditorHealth(NamedTuple):
    problems: list[Problem]
    servers: list[Health]
    last_verdict_at: float | None
    pending: int

    @classmethod
    def of(cls, config: Config, overview: Overview, references: list[Json]) -> Self:
        summaries, health = overview
        problems = [
            *_of_budgets(references),
            *_of_servers([each for each in health if each.is_in_use]),
            *_of_queue(config, summaries, health),
        ]
        problems.sort(key=lambda problem: not problem.stops_all)
        last = max((each.last_verdict_at or 0 for each in health), default=0)
        return cls(problems, health, last or None, sum(s.pending for s in summaries))

    @property
    def has_stopped(self) -> bool:
        return any(problem.stops_all for problem in self.problems)

    @property
    def word(self) -> str:
        if self.problems:
            return "No." if self.has_stopped else "Not fully."
        return "Yes." if self.last_verdict_at else "Not tried yet."

    @property
    def next_step(self) -> str | None:
        return self.problems[0].next_step if self.problems else None


def _of_servers(in_use: list[Health]) -> Iterator[Problem]:
    if not in_use:
        yield Problem("No validator is at work, so nothing is checked.", NO_JUDGE, True)
    do_all_fail = all(each.has_stopped for each in in_use)
    for health in in_use:
        yield from (Problem(*problem, do_all_fail) for problem in health.problems)
        if health.disagrees_with:
            yield Problem(
                f"The {health.noun} {health.address} agrees with no provider, and may "
                "have the wrong model.",
                "Check its weights, or add a provider that you trust.",
            )


def _of_budgets(references: list[Json]) -> Iterator[Problem]:
    for each in references:
        if each["daily_budget"] and each["tokens_today"] >= each["daily_budget"]:
            yield Problem(
                f"Today's budget for the reference {each['name']} is spent.",
                "Raise its `daily_budget`, or wait until midnight UTC.",
            )


def _of_queue(
    config: Config, summaries: list[Summary], health: list[Health]
) -> Iterator[Problem]:
    backlog = [group for summary in summaries for group in summary.backlog]
    step = "Add a validator, or lower `sample_rate`."
    is_explained = any(each.problems for each in health if each.is_in_use)
    if not is_explained and (waiting := why_waiting(backlog, health)):
        yield Problem(*waiting)
    if fullness(config, backlog) >= 1:
        yield Problem("The queue is full, so new answers go unchecked.", step)
    elif any(time.time() - group.due_since > _BEHIND_SECONDS for group in backlog):
        yield Problem("It is over ten minutes behind with its answers.", step)
    if not config.sample_rate and config.providers:
        yield Problem("It picks no answers to check.", "Set `sample_rate` above 0.")
