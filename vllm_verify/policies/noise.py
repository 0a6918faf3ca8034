# SPDX-License-Identifier: Apache-2.0
"""How large an honest executor's errors are, and how likely that makes each one."""

import math

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from vllm_verify.scores.errors import ErrorRange
from vllm_verify.scores.gaps import Values

# A logistic distribution's scale, for a root mean square of 1.
LOGISTIC_SCALE = math.sqrt(3) / math.pi
MOST_NATS = 10
# A range with no width stands for the density there.
_NARROWEST = 1e-6


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Spikes(Strict):
    """At this share of positions, the error is `factor` times as large."""

    share: float = Field(gt=0, lt=1)
    factor: float = Field(ge=1, le=100)


class Stretches(Spikes):
    """The same, for whole runs of `length` positions."""

    length: int = Field(ge=1, le=4096)


class Noise(Strict):
    nats: float = Field(ge=1e-4, le=MOST_NATS)
    """The root mean square of the error in the gap between two logits, at an
    ordinary position. It has a logistic distribution."""
    spikes: Spikes
    stretches: Stretches

    @property
    def rms(self) -> float:
        """Over all positions."""
        variance = math.prod(
            1 + part.share * (part.factor**2 - 1)
            for part in (self.spikes, self.stretches)
        )
        return self.nats * math.sqrt(variance)

    def scaled(self, factor: float) -> "Noise":
        nats = float(f"{self.nats * factor:.3g}")
        return Noise(nats=nats, spikes=self.spikes, stretches=self.stretches)

    def log_chances(
        self, errors: ErrorRange, factors: np.ndarray, pulls: Values = 0
    ) -> np.ndarray:
        """[factor, position] The log of the chance of each position's range, given
        those before it, if the noise were each factor times as large, and leaned
        by each pull. 0 for NaN."""
        applies = ~np.isnan(errors.least)
        sizes = self.sizes(factors)
        least, most, centring = (
            e[applies] if np.ndim(e) else np.full(1, e) for e in errors
        )
        lean = np.multiply.outer(pulls, centring)
        by_size = log_chance_of_range(least - lean, most - least, sizes[..., None])
        return self.in_turn(by_size, applies)

    def sizes(self, factors: np.ndarray) -> np.ndarray:
        """[spike or not, stretch or not, factor] Root mean squares."""
        multiples = np.outer((1, self.spikes.factor), (1, self.stretches.factor))
        return np.multiply.outer(multiples, self.nats * factors)

    def in_turn(self, by_size: np.ndarray, applies: np.ndarray) -> np.ndarray:
        """[factor, position] Each log chance given those before it, from the log
        chances at each of `sizes` of the positions where `applies`."""
        spikes, stretches, count = self.spikes, self.stretches, by_size.shape[2]
        num_runs = -(-len(applies) // stretches.length)
        by_run = np.zeros((2, count, num_runs * stretches.length))
        by_run[..., np.flatnonzero(applies)] = _mix(by_size, spikes.share)
        runs = by_run.reshape(2, count, num_runs, stretches.length)
        so_far = _mix(runs.cumsum(-1), stretches.share)
        so_far[..., 1:] -= so_far[..., :-1]
        return so_far.reshape(count, -1)[:, : len(applies)]

    def log_chance_beyond(self, error: float) -> float:
        """Of an error of at least this size, either way, at one position."""
        spikes, stretches = self.spikes.share, self.stretches.share
        shares = np.log(np.outer((1 - spikes, spikes), (1 - stretches, stretches)))
        scales = self.sizes(np.array(LOGISTIC_SCALE))
        chances = shares - np.logaddexp(0, error / scales)
        return math.log(2) + float(np.logaddexp.reduce(chances, axis=None))


def log_chance_of_range(
    least: np.ndarray, width: np.ndarray, rms: np.ndarray
) -> np.ndarray:
    rate = (1 / (rms * LOGISTIC_SCALE)).astype(np.float32)
    width = np.maximum(width, _NARROWEST).astype(np.float32)
    low, high = least.astype(np.float32), (least + width).astype(np.float32)
    # 1 - exp(-x), since tanh is vectorised and expm1 is not.
    half = np.tanh(width * (rate / 2))
    inside = np.log(2 * half / (1 + half))
    return inside - _softplus(low * rate) - _softplus(high * -rate)


def _softplus(values: np.ndarray) -> np.ndarray:
    # Several times quicker than np.logaddexp or np.log1p, which are not vectorised.
    return np.maximum(values, np.log(1 + np.exp(values.clip(-40, 40))))


def _mix(log_chances: np.ndarray, share: float) -> np.ndarray:
    """Of two cases along the first axis, the second of which has this share."""
    usual, rare = log_chances[0] + math.log1p(-share), log_chances[1] + math.log(share)
    return np.maximum(usual, rare) + _softplus(-np.abs(usual - rare))
