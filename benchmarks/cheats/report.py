# SPDX-License-Identifier: Apache-2.0
"""The tables and the plot of single answers."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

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
_PLOTTED = (
    "another seed",
    "smaller model, best forgery",
    "int4, best forgery",
    "0.7 of the temperature",
    "chosen tail token",
)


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


def plot(panels: Mapping[Policy, Groups], path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (policy, groups) in zip(all_axes, panels.items(), strict=True):
        for name in _PLOTTED:
            needed = _tokens_to_convict(groups[name], policy)
            lengths = np.arange(1, len(groups[name][0].mae) + 1)
            axes.plot(lengths, 100 * (needed[:, None] <= lengths).mean(0), label=name)
        axes.set(title=policy.name, xlabel="tokens")
        axes.grid(alpha=0.3)
    all_axes[0].set_ylabel("answers called fraud (%)")
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=100)


def _tokens_to_convict(answers: list[ScoreArrays], policy: Policy) -> np.ndarray:
    """For each answer. Infinite if it is never fraud."""
    threshold = fraud_threshold(policy.false_fraud_bound)
    reached = (running_evidence(answer, policy) >= threshold for answer in answers)
    return np.array([r.argmax() + 1 if r.any() else np.inf for r in reached])
