# SPDX-License-Identifier: Apache-2.0
"""The states of honest and int4 providers of a mixture of experts, all in FP8.

Each provider has a judge of its own, which measures the reference's noise and draws
the lines as the auditor does. The first run records the model in --cache.
"""

import argparse
import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.precisions.experts import recording
from benchmarks.precisions.simulated import RecordedReference, Runs
from benchmarks.tables import print_table
from tests.support.cheats.noise import RECORDED_NATS
from vllm_verify.evidence.error_meter import Estimate
from vllm_verify.evidence.ledger import Ledger, State
from vllm_verify.evidence.lines import hold_to_lines
from vllm_verify.evidence.pool import pooled_evidence
from vllm_verify.judging.reference_noise import NoiseAwareJudge
from vllm_verify.policies.built_in import PRODUCTION

_LEVELS = 0.4, RECORDED_NATS
_INT4_LEVELS = 0.4, 0.6, 0.8, RECORDED_NATS, 1.2, 1.5
# The greedy ones, with their prompts, are about all that spot checks may cost.
_NUM_ANSWERS, _APP_EVERY = 48, 4
_LENGTH = 64
_NUM_RESAMPLED, _RESAMPLED_ANSWERS = 2000, 200
_GIVES = {True: "logprobs, and stock vLLM's seeded draw", False: "tokens alone"}


@dataclass
class History:
    """What a ledger said after each answer."""

    states: list[State] = field(default_factory=list)
    errors: list[Estimate] = field(default_factory=list)
    evidence: list[float] = field(default_factory=list)
    """Of fraud, from each answer that counts."""
    line: float = 0.0

    def tokens_until(self, *states: State) -> int | None:
        reached = (n for n, state in enumerate(self.states, 1) if state in states)
        return next((n * _LENGTH for n in reached), None)


async def watch(runs: Runs, provider: np.ndarray, full: bool, seed: list) -> History:
    rng = np.random.default_rng(seed)
    reference: Any = RecordedReference(runs, rng)
    judge, ledger, history = NoiseAwareJudge(reference, PRODUCTION), Ledger(), History()
    for number in range(_NUM_ANSWERS):
        request = {
            "messages": [{"role": "user", "content": f"Question {number}"}],
            "temperature": 0 if number % _APP_EVERY else 0.7,
            "max_tokens": _LENGTH,
        }
        seeded = request | {"seed": int(rng.integers(2**31))}
        if full:
            request = seeded = seeded | {"logprobs": True, "top_logprobs": 5}
        body = {"request": seeded, "response": reference.answer_of(provider, request)}
        result = await judge.validate(body | {"draw": "vllm", "fallback": "any"})
        hold_to_lines(result)
        ledger.add(result)
        history.states.append(ledger.state)
        if result.distance and result.distance.counts:
            history.evidence.append(pooled_evidence(result.distance))
        if (record := ledger.leading_model) and (error := record.error):
            history.errors.append(error)
            history.line = record.lines.suspect_above
    return history


def row(runs: Runs, is_honest: bool, full: bool, count: int) -> tuple:
    provider = runs.honest if is_honest else runs.int4
    noise, truth = runs.true_error(runs.honest), runs.true_error(provider)
    kind = round(100 * noise), is_honest, full
    all_ = [asyncio.run(watch(runs, provider, full, [*kind, n])) for n in range(count)]
    sought = (State.OK,) if is_honest else (State.SUSPECT, State.FRAUD)
    lasts = [each.errors[-1].estimate for each in all_ if each.errors]
    return (
        *(f"{noise:.2f}", f"{truth:.2f}", _GIVES[full], count),
        sum(each.states[-1] is State.OK for each in all_),
        *(
            sum(state in each.states for each in all_)
            for state in (State.OK, State.SUSPECT, State.FRAUD)
        ),
        _median([each.tokens_until(*sought) for each in all_], ",.0f"),
        sum(any(error.low > truth for error in each.errors) for each in all_),
        sum(any(error.high < truth for error in each.errors) for each in all_),
        _median(lasts, ".2f"),
        sum(abs(last - truth) <= max(truth / 3, 0.05) for last in lasts),
        _median([each.line for each in all_], ".2f"),
        *([_resampled_frauds(all_)] if is_honest else []),
    )


def _resampled_frauds(histories: list[History]) -> int:
    """Judging is slow, so these providers draw their answers from those judged."""
    evidence = [each for history in histories for each in history.evidence]
    shape, frauds = (_NUM_RESAMPLED, _RESAMPLED_ANSWERS), 0
    for answers in np.random.default_rng(0).choice(evidence, shape).tolist():
        ledger = Ledger()
        for each in answers:
            ledger.add_evidence(each)
        frauds += ledger.state is State.FRAUD
    return frauds


def _median(values: list, form: str) -> str:
    """None is for never."""
    middle = median([np.inf if each is None else each for each in values] or [np.inf])
    return "never" if middle == np.inf else format(middle, form)


def _header(sought: str) -> tuple[str, ...]:
    return (
        *("Honest noise", "True error", "Gives", "Providers", "End `ok`"),
        *("Ever `ok`", "Ever `suspect`", "Ever `fraud`", f"Median tokens to {sought}"),
        *("Interval ever too high", "Ever too low", "Median estimate"),
        *("Estimates within a third", "Median line"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path("build/precisions"))
    parser.add_argument("--honest", type=int, default=200, help="With logprobs.")
    parser.add_argument("--honest-tokens", type=int, default=100, help="Without.")
    parser.add_argument("--int4", type=int, default=20, help="Providers in a row.")
    args = parser.parse_args()
    recorded = recording(args.cache)

    def rows(is_honest: bool, counts: dict[bool, int]) -> Iterator[tuple]:
        for nats in _LEVELS if is_honest else _INT4_LEVELS:
            runs = Runs.at(recorded, nats)
            yield from (row(runs, is_honest, *own) for own in counts.items() if own[1])

    runs = Runs(recorded, 1)
    print(f"As recorded, two runs differ by {runs.true_error(runs.honest):.2f} nats.\n")
    counts = {True: args.honest, False: args.honest_tokens}
    resampled = f"`fraud`, of {_NUM_RESAMPLED:,} resampled"
    print_table((*_header("`ok`"), resampled), rows(True, counts))
    print_table(_header("`suspect`"), rows(False, dict.fromkeys(_GIVES, args.int4)))


if __name__ == "__main__":
    main()
