# SPDX-License-Identifier: Apache-2.0
"""The bets of policy format 1.

Gamblers stake shares of their wealth, at each position, on a clipped score being
above its honest mean. If its expectation is at most that mean, none expects to gain.
"""

from typing import Literal

import numpy as np
from pydantic import Field, model_validator

from vllm_verify.policies.noise import Strict
from vllm_verify.scores.arrays import Scored

Score = Literal[
    "total_variation", "draw_gap", "support_error", "steering", "tail_gap", "overclaim"
]

STAKES = np.array([0.003, 0.01, 0.03, 0.1, 0.2, 0.35, 0.6, 0.9])

# No one position may convict. In format 1 this limits clip / honest_mean.
MAX_ODDS_PER_POSITION = 500


class Bet(Strict):
    """The claim that an honest `score`, less `floor` and clipped to [0, `clip`],
    has a mean of at most `honest_mean`."""

    score: Score
    floor: float = Field(ge=0)
    clip: float = Field(gt=0)
    honest_mean: float = Field(gt=0)
    by_uncertainty: bool = False
    """Stake less where the model is sure, so that predictable text dilutes nothing."""

    @model_validator(mode="after")
    def _check_odds(self) -> "Bet":
        if not self.clip / MAX_ODDS_PER_POSITION <= self.honest_mean <= self.clip:
            raise ValueError(
                f"honest_mean must be between clip / {MAX_ODDS_PER_POSITION} and clip"
            )
        return self

    def clipped(self, scores: Scored) -> np.ndarray:
        """One value per position; NaN where the score does not apply."""
        if self.score == "steering":
            # Otherwise an executor could spend both allowances, a position each.
            values = np.array([scores.draw_gap, scores.support_error], float).max(0)
        else:
            values = np.array(getattr(scores, self.score), dtype=float)
        return (values - self.floor).clip(0, self.clip)

    def weights(self, scores: Scored) -> np.ndarray:
        """The part of the stake that rides on each position."""
        applies = ~np.isnan(self.clipped(scores))
        return applies * np.array(scores.uncertainty if self.by_uncertainty else 1.0)
