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

from vllm.entrypoints.openai.validation.policy import BETS, Bet, Policy
from vllm.entrypoints.openai.validation.protocol import PositionScores
from vllm.entrypoints.openai.validation_sampling import Verdict

STAKES = np.array([0.003, 0.01, 0.03, 0.1, 0.2, 0.35, 0.6, 0.9])


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    log10_evidence: float
    leading_score: Bet
    """The score with the most evidence against the executor."""


def judge(scores: PositionScores, policy: Policy) -> Judgement:
    # [bet, position]; 1 is a fair outcome, and stands where a score does not apply.
    odds = np.stack(
        [policy.clipped(scores, b) / policy.tolerances[b].honest_mean for b in BETS]
    )
    odds[np.isnan(odds)] = 1
    # [bet, stake, position]
    log_wealth = np.log1p(STAKES[:, None] * (odds[:, None] - 1)).cumsum(axis=2)
    evidence = _log10_mean(log_wealth)

    if evidence.max() >= -math.log10(policy.false_fraud_bound):
        peak = int(evidence.argmax())
        return Judgement(Verdict.FRAUD, evidence[peak], _leader(log_wealth[..., peak]))

    # A bad stretch inside a good answer withholds `honest`. It does not convict,
    # because honest noise also comes in stretches.
    lowest = np.minimum.accumulate(log_wealth.clip(max=0), axis=2)
    stretches = (log_wealth - lowest).max(axis=2, keepdims=True)
    best_stretch = _log10_mean(stretches)[0] - math.log10(odds.shape[1])
    if max(evidence[-1], best_stretch) >= math.log10(policy.suspect_odds):
        return Judgement(Verdict.INCONCLUSIVE, evidence[-1], _leader(stretches))
    # So does a token that the model all but rules out, though one proves nothing.
    if odds[BETS.index("overclaim")].mean() > 1:
        return Judgement(Verdict.INCONCLUSIVE, evidence[-1], "overclaim")
    return Judgement(Verdict.HONEST, evidence[-1], _leader(stretches))


def _log10_mean(log_wealth: np.ndarray) -> np.ndarray:
    """Average all gamblers, position by position."""
    gamblers = log_wealth.reshape(-1, log_wealth.shape[2])
    return (np.logaddexp.reduce(gamblers) - math.log(len(gamblers))) / math.log(10)


def _leader(log_wealth: np.ndarray) -> Bet:
    return BETS[int(log_wealth.reshape(len(BETS), -1).max(axis=1).argmax())]
