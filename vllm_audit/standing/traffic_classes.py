# SPDX-License-Identifier: Apache-2.0
"""Pools the evidence on one kind of traffic, for each account of how it was drawn.

One model's answers may take several paths, and a provider could cheat on only the
weakest. So no track vouches for another. docs/design/states.md has the reasoning.
"""

import math
import time
from collections.abc import Mapping
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from vllm_verify.evidence.alarm import Alarm
from vllm_verify.evidence.hypotheses import Hypothesis
from vllm_verify.result import Fit
from vllm_verify.samplers import SAMPLERS
from vllm_verify.scores.temperatures import GRID

# An account that is true ever gets this much against it with a chance of 1 in 100.
SUSPECT_LOG10_EVIDENCE = 2
# The odds for an account, against a swapped model, from which it is borne out.
NEEDED_LOG10_SUPPORT = 3
HALF_LIFE_SECONDS = 7 * 86400
# So that an account can recover from a bad hour. To give up wealth raises no alarm.
_MOST_LOG10_AN_ANSWER, _MOST_WEALTH = 4, 1e5
# Support for each token, where too few have been seen to know.
_LEAST_RATE, USUAL_RATE = 0.002, 0.01
# A substitute's errors make its draw look hotter, by up to this in quadrature.
_HEAT_OF_A_SUBSTITUTE = 0.6
_GRID_SLACK, _CLEAR_NATS = 0.16, 5
CONTRACT = "contract"
"""Stands for any result whose own evidence is as strong as a seeded draw's."""

Doubt = Literal["logprobs", "end_token", "tokens", "temperature", "seed"]


def _left_after(seconds: float) -> float:
    return 0.5 ** (max(seconds, 0) / HALF_LIFE_SECONDS)


class Balance(BaseModel):
    """What speaks against one account, and what has lately spoken for it."""

    alarm: Alarm = Field(default_factory=Alarm)
    support: float = 0.0

    def add(self, log10_evidence: float, log10_support: float) -> None:
        self.alarm.add(
            min(log10_evidence, _MOST_LOG10_AN_ANSWER), SUSPECT_LOG10_EVIDENCE
        )
        self.alarm.wealth = [min(held, _MOST_WEALTH) for held in self.alarm.wealth]
        self.support = min(
            max(self.support + log10_support, 0), 2 * NEEDED_LOG10_SUPPORT
        )


class TrafficClass(BaseModel):
    model: str
    path: str
    """Where the tokens came from."""
    sampling: Literal["greedy", "stated", "left_out"]
    has_tools: bool = False
    balances: dict[str, Balance] = {}
    tokens: int = 0
    weight: float = 0.0
    """Its recent tokens."""
    checked_at: float = 0.0
    log_likelihoods: list[float] = [0.0] * len(GRID)
    log_likelihood_as_asked: float = 0.0
    temperature: float | None = None
    """What was last asked for."""
    suspects: list[str] = []
    open_suspects: list[str] = []
    """Those of its last lineup, and those of them that are not ruled out."""

    def add(
        self,
        evidence: Mapping[str, float],
        tokens: int,
        fit: Fit | None,
        given_at: float | None = None,
    ) -> None:
        had_failed, given_at = (
            self._fails_as_asked,
            min(given_at or math.inf, time.time()),
        )
        fading = _left_after(given_at - self.checked_at)
        freshness = _left_after(self.checked_at - given_at)
        for balance in self.balances.values():
            balance.support *= fading
        for account, log10_evidence in evidence.items():
            support = fit.log10_support.get(account, math.inf) if fit else math.inf
            balance = self.balances.setdefault(account, Balance())
            balance.add(log10_evidence, freshness * min(support, -log10_evidence))
        if (
            self._fails_as_asked
            and not had_failed
            and self._is_refuted(Hypothesis.IGNORES_SEED)
        ):
            for balance in self.balances.values():
                balance.support = 0  # It was earned before the provider changed.
        self.tokens += tokens
        self.checked_at = max(self.checked_at, given_at)
        if fit and len(fit.log_likelihoods) == len(GRID):
            total = 0.99 * np.array(self.log_likelihoods) + fit.log_likelihoods
            self.log_likelihoods = (total - total.max()).round(3).tolist()
            own = np.interp(fit.temperature, GRID, fit.log_likelihoods) - total.max()
            self.log_likelihood_as_asked = 0.99 * self.log_likelihood_as_asked + own
            self.temperature = fit.temperature

    @property
    def doubt(self) -> Doubt | None:
        if self._is_refuted(Hypothesis.LOGPROBS):
            return "logprobs"
        if self._is_refuted(Hypothesis.END_TOKEN):
            return "end_token"
        if self.borne_out:
            return None
        if self._is_refuted(Hypothesis.ANY_TEMPERATURE):
            return "tokens"
        if self._is_refuted(Hypothesis.ANY_SAMPLER) and not self._has_real_logprobs:
            return "temperature"
        if self.path == "text":  # Most long answers may be split another way.
            return None
        return "seed" if self._fails_as_asked and self._follows_seed else None

    @property
    def borne_out(self) -> str | None:
        """The strictest account that enough recent tokens fit."""
        enough = (
            a for a in self._candidates if self._support(a) >= NEEDED_LOG10_SUPPORT
        )
        for account in enough:
            if account != Hypothesis.ANY_SAMPLER or self._lacking_for_tokens_alone <= 0:
                return account
        return None

    @property
    def is_ok(self) -> bool:
        return not (self.doubt or self.open_suspects) and self.borne_out is not None

    @property
    def is_colder(self) -> bool:
        return self._is_refuted(Hypothesis.NOT_COLDER)

    @property
    def other_temperature(self) -> float | None:
        """An estimate, if it was left out or is not the one that was asked for."""
        is_other = self.is_colder or self._is_refuted(Hypothesis.ANY_SAMPLER)
        is_known = min(self.log_likelihoods) < -20 and self.tokens >= 64
        if is_known and (is_other or self.sampling == "left_out"):
            best = GRID[int(np.argmax(self.log_likelihoods))]
            return 0 if best == GRID[0] else best
        return None

    @property
    def is_at_asked_temperature(self) -> bool:
        """As far as is known."""
        if self.log_likelihood_as_asked > -_CLEAR_NATS:
            return True
        asked, best = self.temperature or 0, GRID[int(np.argmax(self.log_likelihoods))]
        return asked - _GRID_SLACK < best <= math.hypot(asked, _HEAT_OF_A_SUBSTITUTE)

    @property
    def tokens_needed(self) -> int:
        if self.is_ok:
            return 0
        support = max(map(self._support, self._candidates), default=0)
        if support >= NEEDED_LOG10_SUPPORT:
            support = NEEDED_LOG10_SUPPORT - self._lacking_for_tokens_alone
        rate = max(support / self.tokens, _LEAST_RATE) if self.tokens else USUAL_RATE
        least = NEEDED_LOG10_SUPPORT / USUAL_RATE if self.open_suspects else 1
        return math.ceil(max((NEEDED_LOG10_SUPPORT - support) / rate, least))

    @property
    def _candidates(self) -> list[str]:
        seeded = sorted(
            (a for a in self.balances if Hypothesis.sampler_of(a)),
            key=lambda a: "@" in a,
        )
        accounts = [CONTRACT, *seeded, Hypothesis.GREEDY, Hypothesis.ANY_SAMPLER]
        # An engine that follows the seed at another temperature fits a seeded account.
        if self._has_real_logprobs and not self._follows_seed:
            accounts.append(Hypothesis.ANY_TEMPERATURE)
        return [a for a in accounts if a in self.balances and not self._is_refuted(a)]

    @property
    def _lacking_for_tokens_alone(self) -> float:
        """Likely tokens are not enough: a smaller model that is drawn cold gives them
        too."""
        if self._has_real_logprobs:
            return 0
        return NEEDED_LOG10_SUPPORT - self._support(Hypothesis.NOT_COLDER)

    @property
    def _fails_as_asked(self) -> bool:
        tried = self.balances.keys() & SAMPLERS
        return bool(tried) and all(map(self._is_refuted, tried))

    @property
    def _follows_seed(self) -> bool:
        return self._is_refuted(Hypothesis.IGNORES_SEED)

    @property
    def _has_real_logprobs(self) -> bool:
        return self._support(Hypothesis.LOGPROBS) >= NEEDED_LOG10_SUPPORT

    def _support(self, account: str) -> float:
        balance, age = self.balances.get(account), time.time() - self.checked_at
        return balance.support * _left_after(age) if balance else 0

    def _is_refuted(self, account: str) -> bool:
        return account in self.balances and self.balances[account].alarm.is_raised
