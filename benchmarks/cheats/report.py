# SPDX-License-Identifier: Apache-2.0
"""The tables: honest answers, cheats in one answer, and cheats over many."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from benchmarks.cheats.trials import Groups
from benchmarks.tables import print_table
from tests.support.evidence import running_evidence
from vllm.entrypoints.openai.validation_sampling import STAGE2_MAE_FRAUD_THRESHOLD
from vllm_verify.evidence.betting import judge
from vllm_verify.evidence.pool import Pool, fraud_threshold
from vllm_verify.policies.policy import Policy
from vllm_verify.scores.arrays import ScoreArrays, Scored
from vllm_verify.verdicts import Verdict

_VERDICTS = Verdict.HONEST, Verdict.INCONCLUSIVE, Verdict.FRAUD
_LENGTHS = 16, 32, 64, 128, 256
_POOLED_LENGTH, _ORDERS = 128, 200


def print_honest(rows: Iterable[tuple[str, Policy, Sequence[Scored]]]) -> None:
    def row(name: str, policy: Policy, answers: Sequence[Scored]) -> list[object]:
        judged = [judge(answer, policy) for answer in answers]
        verdicts = Counter(judgement.verdict for judgement in judged)
        errors = np.concatenate([np.array(a.logprob_error, float) for a in answers])
        peak = max(running_evidence(answer, policy).max() for answer in answers)
        return [
            name,
            f"`{policy.name}`",
            sum(len(answer.mae) for answer in answers),
            f"{np.sqrt(np.nanmean(np.square(errors))):.2f}",
            *(verdicts[verdict] for verdict in _VERDICTS),
            f"{peak:.1f}",
            f"{Pool().extend(j.log10_evidence for j in judged).log10_evidence:.0f}",
        ]

    header = "executor", "policy", "tokens", "error, nats", *_VERDICTS
    print_table((*header, "highest evidence", "pooled"), (row(*r) for r in rows))


def print_cheats(groups: Groups, policy: Policy) -> None:
    def row(name: str, answers: list[ScoreArrays]) -> list[object]:
        needed = _tokens_to_convict(answers, policy)
        longest = max(len(answer.mae) for answer in answers)
        return [
            name,
            len(answers),
            *(f"{np.mean(needed <= n):.0%}" if n <= longest else "" for n in _LENGTHS),
            sum(judge(answer, policy).verdict is Verdict.HONEST for answer in answers),
            sum(answer.mae.mean() > STAGE2_MAE_FRAUD_THRESHOLD for answer in answers),
        ]

    header = f"fraud under `{policy.name}`", "answers", *(f"at {n}" for n in _LENGTHS)
    print_table(
        (*header, "end `honest`", f"MAE > {STAGE2_MAE_FRAUD_THRESHOLD}"),
        (row(*group) for group in groups.items()),
    )


def print_pools(rows: Iterable[tuple[str, Policy, Sequence[ScoreArrays]]]) -> None:
    """Each order of the answers uses each of them at most once."""

    def row(name: str, policy: Policy, answers: Sequence[ScoreArrays]) -> list[object]:
        long = (answer for answer in answers if len(answer.mae) >= _POOLED_LENGTH)
        cut = (ScoreArrays(*(column[:_POOLED_LENGTH] for column in a)) for a in long)
        evidence = [judge(answer, policy).log10_evidence for answer in cut]
        orders = np.random.default_rng(0).permuted([evidence] * _ORDERS, axis=1)
        reached = orders.cumsum(1) >= fraud_threshold(policy.false_fraud_bound)
        needed = np.where(reached.any(1), reached.argmax(1) + 1, np.inf)
        found = np.quantile(needed, (0.5, 0.95), method="higher") * _POOLED_LENGTH
        never = f"not in {len(evidence) * _POOLED_LENGTH}"
        cells = (f"{value:.0f}" if value < np.inf else never for value in found)
        return [name, f"`{policy.name}`", *cells]

    header = "pooled tokens to convict", "policy", "median", "95% of orders"
    print_table(header, (row(*r) for r in rows))


def _tokens_to_convict(answers: list[ScoreArrays], policy: Policy) -> np.ndarray:
    """For each answer. Infinite if it is never fraud."""
    threshold = fraud_threshold(policy.false_fraud_bound)
    reached = (running_evidence(answer, policy) >= threshold for answer in answers)
    return np.array([r.argmax() + 1 if r.any() else np.inf for r in reached])
