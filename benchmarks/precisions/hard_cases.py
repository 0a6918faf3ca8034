# SPDX-License-Identifier: Apache-2.0
"""Two cheats that the error alone is slow to show, on the recorded mixture of experts.

They are an int4 copy beside a reference that is as noisy, and a swap now and then.
"""

import argparse
import asyncio
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.precisions.experts import recording
from benchmarks.precisions.simulated import RecordedReference, Runs
from benchmarks.tables import print_table
from vllm_verify.evidence.ledger import Ledger, State
from vllm_verify.evidence.lines import hold_to_lines
from vllm_verify.judging.reference_noise import NoiseAwareJudge
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.references.suspect_models import SuspectModel

_LENGTH, _MOST_ANSWERS = 64, 48
_LINEUP_LEVELS, _QUIET_NATS, _SWAPPED_SHARE = (0.97, 1.5), 0.08, 0.25


async def _ledgers(
    reference: Any, provider: Callable[[], np.ndarray], *suspects: SuspectModel
) -> AsyncIterator[tuple[int, Ledger]]:
    """After each greedy answer with no logprobs, and with the tokens so far."""
    judge, ledger = NoiseAwareJudge(reference, PRODUCTION, suspects), Ledger()
    for number in range(1, _MOST_ANSWERS + 1):
        request = {"messages": [{"role": "user", "content": f"Question {number}"}]}
        body = {"request": request | {"temperature": 0, "max_tokens": _LENGTH}}
        body["response"] = reference.answer_of(provider(), body["request"])
        hold_to_lines(result := await judge.validate(body | {"draw": "any"}))
        ledger.add(result)
        yield number * _LENGTH, ledger


async def tokens_to_name(runs: Runs, provider: np.ndarray, seed: int) -> float:
    reference = RecordedReference(runs, np.random.default_rng(seed))
    suspect = SuspectModel("int4", reference.of_suspect(runs.noisier_int4))
    async for tokens, ledger in _ledgers(reference, lambda: provider, suspect):
        if ledger.resembles:
            return tokens
    return np.inf


async def swap_now_and_then(runs: Runs, seed: int) -> tuple[float, int]:
    """The tokens until it is `suspect`, and those of them for which it was `ok`."""
    rng, while_ok = np.random.default_rng(seed), 0

    def provider() -> np.ndarray:
        return runs.int4 if rng.random() < _SWAPPED_SHARE else runs.honest

    async for tokens, ledger in _ledgers(RecordedReference(runs, rng), provider):
        if ledger.state in (State.SUSPECT, State.FRAUD):
            return tokens, while_ok
        while_ok += _LENGTH * (ledger.state is State.OK)
    return np.inf, while_ok


def _spread(values: Any) -> str:
    middle, most = np.quantile(values, [0.5, 1], method="higher")
    return f"{middle:,.0f}, at most {most:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path("build/precisions"))
    parser.add_argument("--lineups", type=int, default=20, help="Providers in a row.")
    parser.add_argument("--swaps", type=int, default=100, help="Providers that swap.")
    args = parser.parse_args()
    recorded = recording(args.cache)

    def lineup_row(nats: float) -> tuple:
        runs = Runs.at(recorded, nats)
        copies, honest = (
            [asyncio.run(tokens_to_name(runs, own, n)) for n in range(args.lineups)]
            for own in (runs.noisier_int4, runs.honest)
        )
        named = (np.isfinite(each).sum() for each in (copies, honest))
        return nats, *named, _spread(copies)

    header = "Honest noise", "Copies named", "Honest providers named", "Median tokens"
    print_table(header, map(lineup_row, _LINEUP_LEVELS))

    runs = Runs.at(recorded, _QUIET_NATS)
    found = [asyncio.run(swap_now_and_then(runs, n)) for n in range(args.swaps)]
    until, while_ok = np.array(found).T
    were_ok = while_ok[while_ok > 0]
    row = np.isfinite(until).sum(), _spread(until), len(were_ok), _spread(were_ok)
    print_table(("`suspect`", "Median tokens", "Ever `ok`", "For median tokens"), [row])


if __name__ == "__main__":
    main()
