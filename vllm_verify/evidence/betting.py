# SPDX-License-Identifier: Apache-2.0
"""Turns scores into a verdict whose false-fraud rate is bounded at any length.

Each of a policy's gamblers starts with equal wealth, and bets at every position. If
an honest executor keeps within the policy, given the positions before, no gambler
expects to gain; by Ville's inequality their average wealth ever reaches 1 / bound
with probability at most `bound`. That wealth is the evidence.
"""

import math
from dataclasses import dataclass

import numpy as np

from vllm_verify.evidence.pool import fraud_threshold
from vllm_verify.policies.policy import Policy
from vllm_verify.scores.arrays import Scored
from vllm_verify.verdicts import Verdict


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    log10_evidence: float
    leading_score: str
    """What the gambler with the most evidence against the executor bet on."""


def judge(scores: Scored, policy: Policy) -> Judgement:
    gains = policy.log_gains(scores)
    return judge_gains(gains, policy.gamblers(), policy.outlier(scores), policy)


def judge_gains(
    log_gains: np.ndarray, gamblers: list[str], outlier: str | None, policy: Policy
) -> Judgement:
    """`outlier` names the score, if any, by which one token is all but ruled out."""
    log_wealth = log_gains.cumsum(axis=1)
    evidence = _log10_mean(log_wealth)
    if np.isnan(evidence[-1]):
        raise ArithmeticError("the evidence is not a number")

    threshold = fraud_threshold(policy.false_fraud_bound)
    if evidence.max() >= threshold:
        leader = gamblers[log_wealth[:, evidence.argmax()].argmax()]
        return Judgement(Verdict.FRAUD, _banked(evidence, threshold), leader)

    # A bad stretch inside a good answer withholds `honest`. It does not convict,
    # because honest noise also comes in stretches.
    lowest = np.minimum.accumulate(log_wealth.clip(max=0), axis=1)
    stretches = (log_wealth - lowest).max(axis=1, keepdims=True)
    best_stretch = _log10_mean(stretches)[0] - math.log10(len(evidence))
    leader = gamblers[stretches.argmax()]
    if max(evidence[-1], best_stretch) >= math.log10(policy.suspect_odds):
        return Judgement(Verdict.INCONCLUSIVE, evidence[-1], leader)
    # So does a token that the model all but rules out, though one proves nothing.
    if outlier:
        return Judgement(Verdict.INCONCLUSIVE, evidence[-1], outlier)
    return Judgement(Verdict.HONEST, evidence[-1], leader)


@np.errstate(divide="ignore")
def _banked(evidence: np.ndarray, threshold: float) -> float:
    """The final wealth, if the gamblers put the threshold aside once they reach it.

    Unlike the peak, that still averages at most 1, so a ledger may multiply it.
    """
    crossing = evidence[(evidence >= threshold).argmax()]
    still_staked = np.log1p(-(10 ** (threshold - crossing)))
    ln10 = math.log(10)
    total = np.logaddexp(threshold * ln10, evidence[-1] * ln10 + still_staked) / ln10
    return max(total, threshold)


def _log10_mean(log_wealth: np.ndarray) -> np.ndarray:
    """Average all gamblers, position by position."""
    best = log_wealth.max(axis=0)
    relative = np.exp((log_wealth - best).clip(min=-50)).mean(axis=0)
    return (best + np.log(relative)) / math.log(10)
