# SPDX-License-Identifier: Apache-2.0
"""Stage 2's report on one answer, and what it holds against the executor."""

from vllm.entrypoints.openai.validation_sampling import Verdict
from vllm.validation.distance.evidence import judge
from vllm.validation.distance.policy import BasePolicy
from vllm.validation.distance.scores import ScoreArrays
from vllm.validation.result import DistanceReport
from vllm.validation.verdicts import Finding, Reason


def report_distance(
    scores: ScoreArrays, policy: BasePolicy, counts: bool, texts: list[str] | None
) -> tuple[DistanceReport, Finding | None]:
    """With `texts`, the report has each position's scores."""
    judgement = judge(scores, policy)
    report = DistanceReport(
        verdict=judgement.verdict,
        mae=scores.mae.mean(),
        total_variation=scores.total_variation.mean(),
        draw_gap=scores.draw_gap.mean(),
        support_error=scores.support_error.mean(),
        log10_evidence=judgement.log10_evidence,
        policy=policy.name,
        counts=counts,
        positions=None if texts is None else scores.report(texts),
    )
    score = f"`{judgement.leading_score}`"
    if judgement.verdict is Verdict.FRAUD:
        return report, Finding(
            Reason.DISTANCE_EXCEEDED,
            f"The evidence that this is not the model's answer is "
            f"10^{judgement.log10_evidence:.1f}, most of it from {score}.",
        )
    if judgement.verdict is Verdict.INCONCLUSIVE:
        return report, Finding(
            Reason.DISTANCE_SUSPECT,
            f"The score {score} is above honest noise, but too little to prove fraud.",
        )
    if not counts and judgement.log10_evidence > 0:
        # No ledger will see it, so it must not pass in silence.
        return report, Finding(Reason.DISTANCE_SUSPECT, "Stage 2 found some evidence.")
    return report, None
