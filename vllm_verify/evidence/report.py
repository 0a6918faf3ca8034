# SPDX-License-Identifier: Apache-2.0
"""Stage 2's report on one answer, and what it holds against the executor."""

import numpy as np

from vllm_verify.evidence import error_sizes
from vllm_verify.evidence.betting import Judgement, judge
from vllm_verify.policies.policy import Policy, error_range
from vllm_verify.result import DistanceReport, Fit
from vllm_verify.scores.arrays import ScoreArrays
from vllm_verify.verdicts import CheckFailed, Reason, Verdict

_SCORES = {
    "draws": "the tokens that it picked",
    "tail": "its least likely tokens",
    "logprobs": "the logprobs that it reported",
    "seed": "tokens that do not follow the seed",
    "cut_tokens": "tokens that the filters cut",
    "rarity": "tokens that the model finds unlikely",
}


def report_distance(
    scores: ScoreArrays, policy: Policy, counts: bool, texts: list[str] | None
) -> tuple[DistanceReport, CheckFailed | None]:
    """With `texts`, the report has each position's scores."""
    judgement = judge(scores, policy)
    report = report_of(scores, judgement, policy, counts, texts)
    report.fit = _fit_of(scores, policy) if counts else None
    return report, failure_of(judgement, counts)


def _fit_of(scores: ScoreArrays, policy: Policy) -> Fit:
    draws = error_sizes.of_ranges(error_range(scores, "draws"))
    reported = error_sizes.of_reported(scores.logprob_error)
    return Fit(
        tokens=len(scores.mae),
        errors={
            "promised": error_sizes.packed(draws),
            "logprobs": error_sizes.packed(reported),
        },
        granted_nats=policy.noise.rms,
    )


def report_of(
    scores: ScoreArrays,
    judgement: Judgement,
    policy: Policy,
    counts: bool,
    texts: list[str] | None,
) -> DistanceReport:
    return DistanceReport(
        verdict=judgement.verdict,
        mae=_mean(scores.mae),
        total_variation=_mean(scores.total_variation),
        draw_gap=_mean(scores.draw_gap),
        support_error=_mean(scores.support_error),
        log10_evidence=judgement.log10_evidence,
        policy=policy.name,
        counts=counts,
        positions=None if texts is None else scores.report(texts),
    )


def failure_of(judgement: Judgement, counts: bool) -> CheckFailed | None:
    score = _SCORES[judgement.leading_score]
    if judgement.verdict is Verdict.FRAUD:
        return CheckFailed(
            Reason.DISTANCE_EXCEEDED,
            f"The odds that this is not the model's answer are "
            f"10^{judgement.log10_evidence:.1f} to 1, mostly from {score}.",
        )
    if judgement.verdict is Verdict.INCONCLUSIVE:
        return CheckFailed(
            Reason.DISTANCE_SUSPECT,
            f"By {score}, it is past honest noise, but too little to prove fraud.",
        )
    if not counts and judgement.log10_evidence > 0:
        # No ledger will see it, so it must not pass in silence.
        return CheckFailed(
            Reason.DISTANCE_SUSPECT, "There is slight evidence against it."
        )
    return None


def _mean(values: np.ndarray) -> float | None:
    known = values[~np.isnan(values)]
    return known.mean() if len(known) else None
