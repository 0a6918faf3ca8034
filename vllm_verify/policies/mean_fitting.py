# SPDX-License-Identifier: Apache-2.0
"""The reference policy of format 1, and fitting one like it to honest answers."""

from collections.abc import Sequence

import numpy as np

from vllm_verify.policies.fitting import MIN_CALIBRATION_ANSWERS, long_answers
from vllm_verify.policies.mean_bets import MAX_ODDS_PER_POSITION, Bet
from vllm_verify.policies.policy import Policy
from vllm_verify.scores.arrays import Scored

_CALIBRATION_QUANTILE = 0.95

DEFAULT_POLICY = Policy(
    name="default",
    bets=(
        # Large scores, which noise seldom gives: these convict in few tokens.
        Bet(score="total_variation", floor=0.1, clip=0.1, honest_mean=0.004),
        Bet(
            score="draw_gap",
            floor=0.05,
            clip=0.04,
            honest_mean=0.00012,
            by_uncertainty=True,
        ),
        Bet(
            score="steering",
            floor=0.05,
            clip=0.04,
            honest_mean=0.00012,
            by_uncertainty=True,
        ),
        Bet(score="steering", floor=0.04, clip=0.04, honest_mean=0.0003),
        Bet(score="tail_gap", floor=0.04, clip=0.1, honest_mean=0.003),
        Bet(score="overclaim", floor=2.5, clip=1.0, honest_mean=0.002),
        # Small ones, so that an executor cannot live just under those floors.
        Bet(score="total_variation", floor=0, clip=0.25, honest_mean=0.07),
        Bet(score="draw_gap", floor=0, clip=0.05, honest_mean=0.003),
        Bet(score="support_error", floor=0, clip=0.05, honest_mean=0.008),
    ),
)


def fit_policy(
    answers: Sequence[Scored],
    name: str = "calibrated",
    margin: float = 1.5,
    false_fraud_bound: float = 1e-6,
    least_answers: int = MIN_CALIBRATION_ANSWERS,
) -> Policy:
    """Set each honest mean to `margin` times that of the noisiest honest answers.

    The bound must hold for each answer, not just on average over the traffic.
    """
    if not margin >= 1:
        raise ValueError("the margin must be at least 1")
    long = long_answers(answers, least_answers)
    bets = []
    for bet in DEFAULT_POLICY.bets:
        means = [
            np.average(np.nan_to_num(bet.clipped(answer)), weights=weights)
            for answer in long
            if (weights := bet.weights(answer)).any()
        ]
        if len(means) >= least_answers:  # Else too few draws were in a tail.
            mean = margin * np.quantile(means, _CALIBRATION_QUANTILE)
            mean = float(np.clip(mean, bet.clip / MAX_ODDS_PER_POSITION, bet.clip))
            bet = bet.model_copy(update={"honest_mean": mean})
        bets.append(bet)
    return Policy(name=name, false_fraud_bound=false_fraud_bound, bets=tuple(bets))
