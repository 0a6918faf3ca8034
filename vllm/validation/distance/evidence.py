# SPDX-License-Identifier: Apache-2.0
"""Turns scores into a verdict whose false-fraud rate is bounded at any length.

A gambler stakes a share of their wealth, at each position, on the clipped score
exceeding the policy's honest mean. If an honest score's expectation, given the
positions before it, is at most that mean, no gambler expects to gain; by Ville's
inequality their average wealth ever reaches 1 / bound with probability at most
`bound`. That wealth is the evidence, and it multiplies across answers.
"""

import math
from dataclasses import dataclass

import numpy as np

from vllm.entrypoints.openai.validation_sampling import Verdict
from vllm.validation.distance.policy import Policy, Score
from vllm.validation.distance.pool import fraud_threshold
from vllm.validation.result import PositionScores

STAKES = np.array([0.003, 0.01, 0.03, 0.1, 0.2, 0.35, 0.6, 0.9])


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    log10_evidence: float
    leading_score: Score
    """The score with the most evidence against the executor."""


def judge(scores: PositionScores, policy: Policy) -> Judgement:
    odds = policy.odds(scores)
    # [bet, stake, position]
    log_wealth = np.log1p(STAKES[:, None] * (odds[:, None] - 1)).cumsum(axis=2)
    evidence = _log10_mean(log_wealth)

    def leader(wealth: np.ndarray) -> Score:
        return policy.bets[wealth.reshape(len(odds), -1).max(axis=1).argmax()].score

    if evidence.max() >= fraud_threshold(policy.false_fraud_bound):
        peak = evidence.argmax()
        return Judgement(Verdict.FRAUD, evidence[peak], leader(log_wealth[..., peak]))

    # A bad stretch inside a good answer withholds `honest`. It does not convict,
    # because honest noise also comes in stretches.
    lowest = np.minimum.accumulate(log_wealth.clip(max=0), axis=2)
    stretches = (log_wealth - lowest).max(axis=2, keepdims=True)
    best_stretch = _log10_mean(stretches)[0] - math.log10(odds.shape[1])
    if max(evidence[-1], best_stretch) >= math.log10(policy.suspect_odds):
        return Judgement(Verdict.INCONCLUSIVE, evidence[-1], leader(stretches))
    # So does a token that the model all but rules out, though one proves nothing.
    for bet, outcomes in zip(policy.bets, odds, strict=True):
        if bet.score == "overclaim" and outcomes.mean() > 1:
            return Judgement(Verdict.INCONCLUSIVE, evidence[-1], bet.score)
    return Judgement(Verdict.HONEST, evidence[-1], leader(stretches))


def _log10_mean(log_wealth: np.ndarray) -> np.ndarray:
    """Average all gamblers, position by position."""
    gamblers = log_wealth.reshape(-1, log_wealth.shape[2])
    return (np.logaddexp.reduce(gamblers) - math.log(len(gamblers))) / math.log(10)
