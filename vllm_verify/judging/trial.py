# SPDX-License-Identifier: Apache-2.0
"""An answer as it was measured after one prompt, and how well it fits there."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vllm_verify.evidence.error_sizes import SIZES
from vllm_verify.evidence.lines import FLOORS, MARGIN
from vllm_verify.judging.hypotheses import Hypotheses, Seeded
from vllm_verify.result import DistanceReport, ErrorSource, Fit
from vllm_verify.scores.gaps import log_sum
from vllm_verify.verdicts import CheckFailed, Draw

# Neither one token nor one source of evidence may decide.
_LEAST_LOG_CHANCE, _MOST_NATS_A_SOURCE = -12, 10


@dataclass
class Trial:
    hypotheses: Hypotheses
    report: DistanceReport | None
    """None if no token can be judged."""
    failure: CheckFailed | None
    draw: Draw
    sampler: str | None = None
    """The one that the tokens are shown to follow."""
    seeded: Seeded | None = None
    """The draw that the scores are of, if any."""

    @property
    def log10_evidence(self) -> float:
        return self.report.log10_evidence if self.report else 0

    @property
    def fit(self) -> Fit | None:
        return self.report.fit if self.report else None

    @cached_property
    def misfits(self) -> dict[ErrorSource, float]:
        """The log odds that the error is far too large to be honest, against that it
        is honest."""
        honest = min(self._honest_nats, SIZES[-1] / 2)
        return {
            source: _log_mean(each.of_sizes, 2 * honest <= SIZES)
            - _log_mean(each.of_sizes, honest >= SIZES)
            for source, each in (self.fit.errors.items() if self.fit else ())
            if each.is_followed
        }

    @property
    def misfit(self) -> float:
        """Of all sources. Any draw follows a seed if the error is large enough, so a
        seed counts only for the prompt."""
        most = _MOST_NATS_A_SOURCE
        return sum(
            min(max(odds, -most), 0 if source == "seed" else most)
            for source, odds in self.misfits.items()
        )

    @property
    def worst_misfit(self) -> float:
        return max(self.misfits.values(), default=0)

    @cached_property
    def score(self) -> float:
        """In nats. It is highest for the prompt that the answer follows best."""
        lists, is_exempt, _ = self.hypotheses.asked
        # Noise makes even a greedy answer look about this hot.
        temperature = max(self.hypotheses.temperature, self._honest_nats)
        chances = lists.log_chances(temperature).clip(min=_LEAST_LOG_CHANCE)
        return float(chances[~is_exempt].sum()) - self.misfit

    @property
    def _honest_nats(self) -> float:
        return max(FLOORS[16], MARGIN * self.hypotheses.rendering.noise_nats)


def _log_mean(log_likelihoods: list[float], is_among: np.ndarray) -> float:
    own = np.array(log_likelihoods)[is_among]
    return float(log_sum(own)) - math.log(len(own))
