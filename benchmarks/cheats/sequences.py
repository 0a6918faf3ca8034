# SPDX-License-Identifier: Apache-2.0
"""The tables of many answers from one executor: pools and ledgers."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from benchmarks.tables import print_table
from vllm_verify.evidence.betting import judge
from vllm_verify.evidence.ledger import Ledger
from vllm_verify.evidence.pool import fraud_threshold
from vllm_verify.policies.policy import Policy
from vllm_verify.scores.arrays import ScoreArrays

Answers = Sequence[ScoreArrays]

ANSWER_TOKENS = 128
HONEST_HISTORY = 1000
_ORDERS = 200
_MOST_ANSWERS = 2000


def print_pools(rows: Iterable[tuple[str, Policy, Answers]]) -> None:
    """Each order of the answers uses each of them at most once."""

    def row(name: str, policy: Policy, answers: Answers) -> list[object]:
        evidence, rng = _evidence(answers, policy), np.random.default_rng(0)
        pools = rng.permuted(np.tile(evidence, (_ORDERS, 1)), axis=1).cumsum(1)
        reached = pools >= fraud_threshold(policy.false_fraud_bound)
        needed = np.where(reached.any(1), reached.argmax(1) + 1, np.inf)
        limit = f"not in {len(evidence) * ANSWER_TOKENS}"
        return [name, f"`{policy.name}`", *_quantiles(needed * ANSWER_TOKENS, limit)]

    header = "pooled tokens to convict", "policy", "median", "95% of orders"
    print_table(header, (row(*r) for r in rows))


def print_delays(rows: Iterable[tuple[Policy, Answers, Answers]]) -> None:
    """Answers are picked with replacement, after a long honest history."""

    def row(
        policy: Policy, honest: np.ndarray, cheats: np.ndarray, every: int
    ) -> list[str]:
        rng = np.random.default_rng(0)
        delays = [_delay(honest, cheats, every, rng) for _ in range(_ORDERS)]
        limit = f"over {_MOST_ANSWERS}"
        return [f"`{policy.name}`", f"1 in {every}", *_quantiles(delays, limit)]

    header = "policy", "answers that cheat", "median delay", "95% of runs"
    print_table(
        header,
        (
            row(policy, _evidence(honest, policy), _evidence(cheats, policy), every)
            for policy, honest, cheats in rows
            for every in (1, 10)
        ),
    )


def print_drafts(
    policy: Policy, by_tolerance: Mapping[float, list[tuple[ScoreArrays, float]]]
) -> None:
    rows = []
    for tolerance, results in by_tolerance.items():
        answers, shares = zip(*results, strict=True)
        evidence = _evidence(answers, policy).mean()
        rows.append((f"{tolerance:.2f}", f"{np.mean(shares):.0%}", f"{evidence:+.1f}"))
    header = f"tolerance under `{policy.name}`, nats", "drafts kept"
    print_table((*header, f"mean evidence of {ANSWER_TOKENS} tokens"), rows)


def _delay(
    honest: np.ndarray, cheats: np.ndarray, every: int, rng: np.random.Generator
) -> float:
    ledger = Ledger()
    for evidence in rng.choice(honest, HONEST_HISTORY):
        ledger.add_evidence(evidence)
    if ledger.evidence_convicts:
        raise RuntimeError("the ledger convicted an honest executor")
    for count in range(1, _MOST_ANSWERS + 1):
        ledger.add_evidence(rng.choice(honest if count % every else cheats))
        if ledger.evidence_convicts:
            return count
    return np.inf


def _evidence(answers: Answers, policy: Policy) -> np.ndarray:
    """Of each answer that is long enough, cut to ANSWER_TOKENS."""
    long = (answer for answer in answers if len(answer.mae) >= ANSWER_TOKENS)
    cut = (ScoreArrays(*(column[:ANSWER_TOKENS] for column in a)) for a in long)
    return np.array([judge(answer, policy).log10_evidence for answer in cut])


def _quantiles(values: Sequence[float] | np.ndarray, if_never: str) -> list[str]:
    found = np.quantile(values, (0.5, 0.95), method="higher")
    return [f"{value:.0f}" if value < np.inf else if_never for value in found]
