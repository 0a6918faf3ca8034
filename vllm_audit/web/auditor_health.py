# SPDX-License-Identifier: Apache-2.0
"""Whether the auditor itself is doing its job."""

import time
from collections.abc import Iterator
from typing import NamedTuple, Self

from vllm_audit.config.settings import Config
from vllm_audit.standing.summary import Summary
from vllm_audit.standing.validator_advice import explain
from vllm_audit.store.backlog import fullness
from vllm_audit.store.standings import Overview
from vllm_verify.wire.shapes import Json

# A worker lists its validators each minute.
_IN_USE_SECONDS = 300
_BEHIND_SECONDS = 600


class Problem(NamedTuple):
    sentence: str
    next_step: str
    stops_all: bool = False


class AuditorHealth(NamedTuple):
    problems: list[Problem]
    validators: list[Json]
    """As in the API, each with its `state`."""
    last_verdict_at: float | None
    pending: int

    @classmethod
    def of(cls, config: Config, overview: Overview, references: list[Json]) -> Self:
        summaries, validators, health = overview
        since = time.time() - _IN_USE_SECONDS
        in_use = {each.address for each in health if each.listed_at > since}
        shown = [v | {"state": _state(v, v["address"] in in_use)} for v in validators]
        problems = [
            *_of_budgets(references),
            *_of_validators([v for v in shown if v["address"] in in_use]),
            *_of_queue(config, summaries),
        ]
        problems.sort(key=lambda problem: not problem.stops_all)
        last = max((each.last_verdict_at or 0 for each in health), default=0)
        return cls(problems, shown, last or None, sum(s.pending for s in summaries))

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


def _state(validator: Json, is_in_use: bool) -> str:
    if validator["doubted"]:
        return "doubted"
    if not is_in_use:
        return "not in use"
    if validator["trouble"]:
        return "failing"
    return "working" if validator["verdicts"] else "not asked yet"


def _of_validators(in_use: list[Json]) -> Iterator[Problem]:
    if not in_use:
        step = "Add a `--reference` or a `--validator`, or run `vllm-audit work`."
        yield Problem("No validator is at work, so nothing is checked.", step, True)
    # A refusal is of one request.
    do_all_fail = all(v["trouble"] not in (None, "refused") for v in in_use)
    for validator in in_use:
        who = f"The validator {validator['address']}"
        if validator["trouble"]:
            problem, step = explain(validator["trouble"])
            yield Problem(f"{who} {problem}.", step, do_all_fail)
        elif validator["doubted"]:
            yield Problem(
                f"{who} agrees with no provider, and may have the wrong model.",
                "Check that validator's weights, or add a provider that you trust.",
            )


def _of_budgets(references: list[Json]) -> Iterator[Problem]:
    for each in references:
        if each["daily_budget"] and each["tokens_today"] >= each["daily_budget"]:
            yield Problem(
                f"Today's budget for the reference {each['name']} is spent.",
                "Raise its `daily_budget`, or wait until midnight UTC.",
            )


def _of_queue(config: Config, summaries: list[Summary]) -> Iterator[Problem]:
    backlog = [group for summary in summaries for group in summary.backlog]
    step = "Add a validator, or lower `sample_rate`."
    if trouble := next(filter(None, (group.trouble for group in backlog)), None):
        problem, own_step = explain(trouble)
        yield Problem(f"Some answers wait, because a validator {problem}.", own_step)
    if fullness(config, backlog) >= 1:
        yield Problem("The queue is full, so new answers go unchecked.", step)
    elif any(time.time() - group.due_since > _BEHIND_SECONDS for group in backlog):
        yield Problem("It is over ten minutes behind with its answers.", step)
    if not config.sample_rate and config.providers:
        yield Problem("It picks no answers to check.", "Set `sample_rate` above 0.")
