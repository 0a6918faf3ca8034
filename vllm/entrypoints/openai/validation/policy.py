# SPDX-License-Identifier: Apache-2.0
"""How much noise a validator grants an honest executor. Never the response's to set."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from vllm.entrypoints.openai.validation.protocol import PositionScores

Bet = Literal[
    "total_variation", "draw_gap", "support_error", "steering", "tail_gap", "overclaim"
]
BETS: tuple[Bet, ...] = get_args(Bet)

# One position may multiply the evidence by at most clip / honest_mean.
MAX_ODDS_PER_POSITION = 500

MIN_CALIBRATION_ANSWERS = 10
_MIN_CALIBRATION_POSITIONS = 32
_CALIBRATION_QUANTILE = 0.95


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Tolerance(_Strict):
    clip: float = Field(gt=0)
    honest_mean: float = Field(gt=0)
    """A bound on the mean of the clipped score, for an honest executor."""

    @model_validator(mode="after")
    def _check_odds(self) -> "Tolerance":
        if not self.clip / MAX_ODDS_PER_POSITION <= self.honest_mean <= self.clip:
            raise ValueError(
                f"honest_mean must be between clip / {MAX_ODDS_PER_POSITION} and clip"
            )
        return self


class Policy(_Strict):
    format: Literal[1] = 1
    name: str = Field(min_length=1)
    false_fraud_bound: float = Field(default=1e-6, gt=0, le=1e-3)
    suspect_odds: float = Field(default=10, gt=1)
    """From this much evidence up to fraud, an answer is inconclusive."""
    tolerances: dict[Bet, Tolerance] = Field(min_length=len(BETS))

    @classmethod
    def load(cls, path: str | Path) -> "Policy":
        try:
            return cls.model_validate_json(Path(path).read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeError, ValidationError) as error:
            raise ValueError(f"Cannot use the policy file {path}: {error}") from None

    def save(self, path: str | Path) -> None:
        Path(path).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def clipped(self, scores: PositionScores, bet: Bet) -> np.ndarray:
        """One value per position; NaN where the score does not apply."""
        if bet == "steering":
            # Otherwise an executor could spend both allowances, a position each.
            values = np.add(scores.draw_gap, scores.support_error)
        else:
            values = np.array(getattr(scores, bet), dtype=float)
        return values.clip(0, self.tolerances[bet].clip)


DEFAULT_POLICY = Policy(
    name="default",
    tolerances={
        "total_variation": Tolerance(clip=0.25, honest_mean=0.06),
        "draw_gap": Tolerance(clip=0.05, honest_mean=0.003),
        "support_error": Tolerance(clip=0.1, honest_mean=0.01),
        "steering": Tolerance(clip=0.1, honest_mean=0.012),
        "tail_gap": Tolerance(clip=0.2, honest_mean=0.025),
        "overclaim": Tolerance(clip=1.0, honest_mean=0.002),
    },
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
    tolerances = {}
    for bet, default in DEFAULT_POLICY.tolerances.items():
        series = (DEFAULT_POLICY.clipped(answer, bet) for answer in long)
        means = [np.nanmean(values) for values in series if not np.isnan(values).all()]
        if len(means) < MIN_CALIBRATION_ANSWERS:  # Too few draws fell in a tail.
            tolerances[bet] = default
            continue
        mean = margin * np.quantile(means, _CALIBRATION_QUANTILE)
        lowest = default.clip / MAX_ODDS_PER_POSITION
        tolerances[bet] = Tolerance(
            clip=default.clip, honest_mean=np.clip(mean, lowest, default.clip)
        )
    return Policy(name=name, false_fraud_bound=false_fraud_bound, tolerances=tolerances)
