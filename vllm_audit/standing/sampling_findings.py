# SPDX-License-Identifier: Apache-2.0
"""How a provider draws one model's tokens: its temperature, and its end token."""

import math
from collections.abc import Iterator

import numpy as np
from pydantic import BaseModel, Field

from vllm_audit.standing.billing_findings import ProviderFinding
from vllm_verify.evidence.alarm import Alarm
from vllm_verify.evidence.ledger import SUSPECT_LOG10_EVIDENCE
from vllm_verify.result import Fit
from vllm_verify.scores.temperatures import GRID

_KEPT = 0.99
_GRID_SLACK, _CLEAR_NATS, _KNOWN_NATS = 0.16, 5, 20
# So that it can recover from a bad hour. To give up wealth raises no alarm.
_MOST_LOG10_AN_ANSWER, _MOST_WEALTH = 4, 1e5
_PADDING = "It holds back the end token, so its answers run on and cost more."


class Temperature(BaseModel):
    log_likelihoods: list[float] = [0.0] * len(GRID)
    log_likelihood_as_asked: float = 0.0
    asked: float = 1.0
    """In the last request."""

    def add(self, log_likelihoods: list[float], asked: float) -> None:
        total = _KEPT * np.array(self.log_likelihoods) + log_likelihoods
        self.log_likelihoods = (total - total.max()).round(3).tolist()
        own = np.interp(asked, GRID, log_likelihoods) - total.max()
        self.log_likelihood_as_asked = _KEPT * self.log_likelihood_as_asked + own
        self.asked = asked

    @property
    def estimate(self) -> float | None:
        if min(self.log_likelihoods) > -_KNOWN_NATS:
            return None
        best = GRID[int(np.argmax(self.log_likelihoods))]
        return 0 if best == GRID[0] else best

    def is_other(self, error: float) -> bool:
        """An error makes a draw look hotter, by up to its own size in quadrature."""
        hottest = math.hypot(self.asked, error) + _GRID_SLACK
        is_near = self.asked - _GRID_SLACK < (self.estimate or 0) < hottest
        return self.log_likelihood_as_asked < -_CLEAR_NATS and not is_near


class SamplingFindings(BaseModel):
    temperatures: dict[str, Temperature] = {}
    """For requests that are `greedy`, have one `stated`, or have it `left_out`."""
    padding: Alarm = Field(default_factory=Alarm)
    tokens: int = 0

    def add(self, fit: Fit, stated: float | None) -> None:
        self.tokens += fit.tokens
        if fit.log_likelihoods and fit.temperature is not None:
            kind = "left_out" if stated is None else "stated" if stated else "greedy"
            own = self.temperatures.setdefault(kind, Temperature())
            own.add(fit.log_likelihoods, fit.temperature)
        if (evidence := fit.log10_evidence_of_padding) is not None:
            alarm = self.padding
            alarm.add(min(evidence, _MOST_LOG10_AN_ANSWER), SUSPECT_LOG10_EVIDENCE)
            alarm.wealth = [min(held, _MOST_WEALTH) for held in alarm.wealth]

    def findings(self, error: float | None) -> Iterator[ProviderFinding]:
        """Another model looks like another temperature. So that is named only where
        the `error` is known to be small."""
        if self.padding.is_raised:
            yield ProviderFinding("end_token", self.tokens, _PADDING, True)
        for kind, own in self.temperatures.items():
            if error is None or (found := own.estimate) is None:
                continue
            drawn = f"sample at about {found:g}" if found else "decode greedily"
            if kind == "left_out":
                detail = f"Where `temperature` is left out, it seems to {drawn}."
                yield ProviderFinding("temperature", found, detail)
            elif own.is_other(error):
                asked = f"Asked for a `temperature` of {own.asked:g}"
                detail = f"{asked}, it seems to {drawn}."
                yield ProviderFinding("temperature", found, detail)
