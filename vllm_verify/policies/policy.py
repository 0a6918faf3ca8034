# SPDX-License-Identifier: Apache-2.0
"""How much noise a validator grants an honest executor. Never the response's to set."""

import math
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from vllm_verify.policies.noise import Noise, Strict
from vllm_verify.scores.arrays import Scored
from vllm_verify.scores.errors import LARGEST_ERROR, ErrorRange

Subject = Literal["draws", "tail", "logprobs"]

# A bet on the draws covers the second one too, or a cheat would hide in the tail.
_BETTORS: dict[Subject, tuple[Subject, ...]] = {
    "draws": ("draws",),
    "tail": ("draws", "tail"),
    "logprobs": ("logprobs",),
}

# No one position may convict.
MAX_ODDS_PER_POSITION = 500

# One error withholds `honest` if noise gives it in fewer answers than this.
_OUTLIER_SHARE = 1e-3


class NoiseBet(Strict):
    """The bet that the errors `on` something are `factor` times the honest noise."""

    on: Subject
    factor: float = Field(ge=1, le=1e4)
    pull: float = Field(default=0, ge=0, le=1)
    """How far they also lean towards `centring_error`: 1 for an executor that
    ignores the seed, and 0.3 for one that uses 0.7 of the temperature."""


class Policy(Strict):
    format: Literal[2] = 2
    name: str = Field(min_length=1)
    false_fraud_bound: float = Field(default=1e-6, gt=0, le=1e-3)
    suspect_odds: float = Field(default=10, gt=1)
    """From this much evidence up to fraud, an answer is inconclusive."""
    precision_bits: int = Field(ge=1, le=64)
    """The narrowest weights, activations or KV cache that the noise allows for."""
    noise: Noise
    bets: tuple[NoiseBet, ...] = Field(min_length=1, max_length=64)

    def save(self, path: str | Path) -> None:
        Path(path).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def gamblers(self) -> list[str]:
        """What each gambler bets on."""
        return [bet.on for bet in self.bets]

    def log_gains(self, scores: Scored) -> np.ndarray:
        """[gambler, position] The log of what each position multiplies the wealth
        by. For an honest executor that is at most 1 on average."""
        subjects = (self.log_gains_on(s, error_range(scores, s)) for s in _BETTORS)
        return self.capped(np.sum(list(subjects), axis=0))

    def log_gains_on(self, subject: Subject, errors: ErrorRange) -> np.ndarray:
        """The log of each bet's likelihood ratio, from the errors of one subject."""
        gains = np.zeros((len(self.bets), len(errors.least)))
        rows = [row for row, bet in enumerate(self.bets) if bet.on in _BETTORS[subject]]
        if rows and not np.isnan(errors.least).all():
            factors = np.array([1, *(self.bets[row].factor for row in rows)])
            pulls = np.array([0, *(self.bets[row].pull for row in rows)])
            chances = self.noise.log_chances(errors, factors, pulls)
            gains[rows] = chances[1:] - chances[0]
        return gains

    @staticmethod
    def capped(log_gains: np.ndarray) -> np.ndarray:
        return log_gains.clip(max=math.log(MAX_ODDS_PER_POSITION))

    def outlier(self, scores: Scored) -> str | None:
        """The score, if any, by which the model all but rules a token out."""
        errors = np.asarray(scores.least_error, dtype=float)
        largest = np.nanmax(errors, initial=-LARGEST_ERROR)
        log_chance = self.noise.log_chance_beyond(largest)
        return "draws" if is_outlier(log_chance, len(errors)) else None

    def allows_precision(self, bits: int, own_bits: int) -> bool:
        """Whether the policy covers an executor that computes with so few bits."""
        # A model that is published in 4 bits is the model, if the validator runs it.
        allows_quantised = self.precision_bits <= 8
        return bits >= self.precision_bits or (allows_quantised and bits >= own_bits)


def is_outlier(log_chance: float, num_positions: int) -> bool:
    return log_chance + math.log(num_positions) < math.log(_OUTLIER_SHARE)


def error_range(scores: Scored, subject: Subject) -> ErrorRange:
    columns: Any = {
        "draws": (scores.least_error, scores.most_error, scores.centring_error),
        "tail": (scores.least_tail_error, scores.most_tail_error),
        "logprobs": (scores.logprob_error, scores.logprob_error),
    }[subject]
    return ErrorRange(*np.array(columns, dtype=float))
