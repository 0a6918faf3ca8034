# SPDX-License-Identifier: Apache-2.0
"""Bets that an executor is nearer a suspect than the claimed model, and pools them.

A bet is on the sign of a clipped score's mean, so it assumes no size of noise.
docs/design/statistics.md says what it does assume.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from vllm_verify.evidence.alarm import Alarm
from vllm_verify.result import Control, Passage, Resemblance

TOKENS, SEED, LOGPROBS = "tokens", "seed", "logprobs"
# The odds for the claimed model from which a suspect is ruled out.
RULING_LOG10_SUPPORT = 3
_MOST_LOG10_SUPPORT = 6
# With this much against it, an executor that is trusted shows the lineup to be unfair.
_DOUBTFUL_LOG10_EVIDENCE = 2
# The support that is left after an answer which could not be compared.
_KEPT = 0.95


class Bet(NamedTuple):
    clip: float
    stake: float
    """The share of its wealth that it wins or loses at the clip."""

    def log10_gain(self, scores: np.ndarray) -> float:
        clipped = np.nan_to_num(scores / self.clip).clip(-1, 1)
        return float(np.log10(1 + self.stake * clipped).sum())


# Chosen for int4 at the louder recorded noise, on other text than the figures'.
BETS = {TOKENS: Bet(0.5, 0.3), SEED: Bet(0.5, 0.4), LOGPROBS: Bet(0.75, 0.85)}


def passage_of(
    context: str, scores: Mapping[str, np.ndarray], follows_seed: bool
) -> Passage:
    evidence = {bet: BETS[bet].log10_gain(own) for bet, own in scores.items()}
    if SEED in evidence and not follows_seed:
        evidence[SEED] = _if_not_placed(evidence[SEED])
    # Logprobs can be forged, so they speak for nobody.
    best = SEED if follows_seed else TOKENS
    support = BETS[best].log10_gain(-scores[best])
    return Passage(context=context, log10_evidence=evidence, log10_support=support)


def _if_not_placed(log10_evidence: float) -> float:
    """Where the answer itself decides whether a bet is placed, to skip its losses
    would favour the bettor."""
    return min(log10_evidence, 0)


def evidence_of(passages: list[Passage]) -> dict[str, float]:
    """For each bet that was placed."""
    return {
        bet: sum(each.log10_evidence.get(bet, 0) for each in passages)
        for bet in BETS
        if any(bet in each.log10_evidence for each in passages)
    }


def log10_mean(by_bet: Mapping[str, float]) -> float:
    """A bet that was not placed keeps its stake."""
    logs = np.array([by_bet.get(bet, 0) for bet in BETS]) * math.log(10)
    return float(np.logaddexp.reduce(logs) / math.log(10) - math.log10(len(BETS)))


class Likeness(BaseModel):
    """One executor and one suspect. Each bet has its own alarm, so that forged logprobs
    lose only their own stake."""

    stake: float
    alarms: dict[str, Alarm] = {}
    controlled: dict[str, Alarm] = {}
    """The same, for only the answers that may convict."""
    is_named: bool = False
    convicts: bool = False
    support: float = 0.0
    was_ruled_out: bool = False
    """Whether the support has ever been as high as it can be."""
    control: Control = "none"
    problem: str | None = None

    def add(
        self, entry: Resemblance, is_first: Callable[[str], bool], threshold: float
    ) -> None:
        self.control, self.problem = entry.control, entry.problem
        if entry.control == "failed" and not self.convicts:
            self.is_named = False
            _empty(self.alarms)
            self.acquit()
        if entry.problem:
            self.support *= _KEPT
            return
        passages = [each for each in entry.passages if is_first(each.context)]
        for bet, evidence in evidence_of(passages).items():
            self.alarms.setdefault(bet, Alarm.early()).add(evidence, math.inf)
            if entry.control == "sound":
                own = evidence if entry.counts else _if_not_placed(evidence)
                self.controlled.setdefault(bet, Alarm.early()).add(own, math.inf)
        self.is_named |= self.log10_total >= threshold
        self.convicts |= self.is_named and self.log10_controlled >= threshold
        support = self.support + sum(each.log10_support for each in passages)
        self.support = min(max(support, 0), _MOST_LOG10_SUPPORT)
        self.was_ruled_out |= support >= _MOST_LOG10_SUPPORT

    def acquit(self) -> None:
        _empty(self.controlled)
        self.convicts = False

    @property
    def log10_total(self) -> float:
        return self._total(self.alarms)

    @property
    def log10_controlled(self) -> float:
        return self._total(self.controlled)

    @property
    def is_doubtful(self) -> bool:
        return self.is_named or self.log10_total >= _DOUBTFUL_LOG10_EVIDENCE

    @property
    def is_ruled_out(self) -> bool:
        return self.support >= RULING_LOG10_SUPPORT and not self.is_doubtful

    @property
    def as_control(self) -> Control:
        """What it shows, if the executor is known to be honest."""
        if self.is_doubtful:
            return "failed"
        return "sound" if self.was_ruled_out else "none"

    def _total(self, alarms: dict[str, Alarm]) -> float:
        totals = {bet: alarm.log10_total for bet, alarm in alarms.items()}
        return log10_mean(totals) + math.log10(self.stake)


def _empty(alarms: dict[str, Alarm]) -> None:
    """They keep their count of answers, and so what they have spent."""
    for alarm in alarms.values():
        alarm.wealth = [0.0] * len(alarm.wealth)
