# SPDX-License-Identifier: Apache-2.0
"""How much noise a validator grants an honest executor. Never the response's to set."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from vllm.validation.result import PositionScores

Score = Literal[
    "total_variation", "draw_gap", "support_error", "steering", "tail_gap", "overclaim"
]

# One position may multiply the evidence by at most clip / honest_mean.
MAX_ODDS_PER_POSITION = 500

MIN_CALIBRATION_ANSWERS = 10
_MIN_CALIBRATION_POSITIONS = 32
_CALIBRATION_QUANTILE = 0.95


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Bet(_Strict):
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

    def clipped(self, scores: PositionScores) -> np.ndarray:
        """One value per position; NaN where the score does not apply."""
        if self.score == "steering":
            # Otherwise an executor could spend both allowances, a position each.
            values = np.maximum(scores.draw_gap, scores.support_error)
        else:
            values = np.array(getattr(scores, self.score), dtype=float)
        return (values - self.floor).clip(0, self.clip)

    def weights(self, scores: PositionScores) -> np.ndarray:
        """The part of the stake that rides on each position."""
        applies = ~np.isnan(self.clipped(scores))
        return applies * np.array(scores.uncertainty if self.by_uncertainty else 1.0)


class Policy(_Strict):
    format: Literal[1] = 1
    name: str = Field(min_length=1)
    false_fraud_bound: float = Field(default=1e-6, gt=0, le=1e-3)
    suspect_odds: float = Field(default=10, gt=1)
    """From this much evidence up to fraud, an answer is inconclusive."""
    bets: tuple[Bet, ...] = Field(min_length=1)

    @classmethod
    def load(cls, path: str | Path) -> "Policy":
        try:
            return cls.model_validate_json(Path(path).read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeError, ValidationError) as error:
            raise ValueError(f"Cannot use the policy file {path}: {error}") from None

    def save(self, path: str | Path) -> None:
        Path(path).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def odds(self, scores: PositionScores) -> np.ndarray:
        """[bet, position] What a stake of 1 returns: for an honest executor, at most
        1 on average."""
        gains = [bet.clipped(scores) / bet.honest_mean - 1 for bet in self.bets]
        return 1 + np.nan_to_num(gains) * [bet.weights(scores) for bet in self.bets]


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
    answers: Sequence[PositionScores],
    name: str = "calibrated",
    margin: float = 1.5,
    false_fraud_bound: float = 1e-6,
) -> Policy:
    """Set each honest mean to `margin` times that of the noisiest honest answers.

    The bound must hold for each answer, not just on average over the traffic.
    """
    if not margin >= 1:
        raise ValueError("the margin must be at least 1")
    long = [a for a in answers if len(a.draw_gap) >= _MIN_CALIBRATION_POSITIONS]
    if len(long) < MIN_CALIBRATION_ANSWERS:
        raise ValueError(
            f"calibration needs {MIN_CALIBRATION_ANSWERS} answers of at least "
            f"{_MIN_CALIBRATION_POSITIONS} tokens, and has {len(long)}"
        )
    bets = []
    for bet in DEFAULT_POLICY.bets:
        means = [
            np.average(np.nan_to_num(bet.clipped(answer)), weights=weights)
            for answer in long
            if (weights := bet.weights(answer)).any()
        ]
        if len(means) >= MIN_CALIBRATION_ANSWERS:  # Else too few draws were in a tail.
            mean = margin * np.quantile(means, _CALIBRATION_QUANTILE)
            mean = float(np.clip(mean, bet.clip / MAX_ODDS_PER_POSITION, bet.clip))
            bet = bet.model_copy(update={"honest_mean": mean})
        bets.append(bet)
    return Policy(name=name, false_fraud_bound=false_fraud_bound, bets=tuple(bets))
