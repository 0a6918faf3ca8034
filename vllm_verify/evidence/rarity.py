# SPDX-License-Identifier: Apache-2.0
"""Bets that sampled tokens are less likely than an exact sampler's would be.

Rank the model's tokens, and let u be the share of probability that lies at or after the
reported one. For an exact sampler u is uniform, whatever its random numbers are. A
filter that we do not know of only makes u larger, and every bet pays for a small u, so
no filter can raise the evidence.
"""

import math
from typing import NamedTuple

import numpy as np

from vllm_verify.policies.noise import LOGISTIC_SCALE, Noise
from vllm_verify.scores.errors import rivalry
from vllm_verify.scores.measurements import TokenErrors

# (share, power): at this share of positions, the chance of u or less is u ** power.
BETS = np.array([(0.06, 0.3), (0.25, 0.4), (0.6, 0.5)])
# Noise lifts a crowd of unlikely tokens more than it lowers them. In log-odds.
_CROWD_LIFT = 0.6
_LEAST_LOG = -60.0


class Rarity(NamedTuple):
    """[n] each: the logs of the ends of each token's range of u. NaN for no bet."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(
        cls, token_errors: TokenErrors, temperature: float, noise: Noise
    ) -> "Rarity":
        """With the policy's noise, which makes an unlikely token a little likelier."""
        error = LOGISTIC_SCALE * noise.rms * rivalry(temperature)
        spread = math.hypot(temperature, error)
        lift = _CROWD_LIFT * (error / spread) ** 2
        # A token that the filters cut also needs an error that lets it in.
        admitted = math.log(2) + _log_sigmoid(-token_errors.admission / error)
        low, high = (
            np.maximum(_log_sigmoid(lift - nats / spread) + admitted, _LEAST_LOG)
            for nats in (token_errors.most, token_errors.least)
        )
        return cls(low, high)

    def log_gains(self) -> np.ndarray:
        """[bet, position] Each bet's density, as its mean over the token's range."""
        share, power = BETS.T[:, :, None]
        width = np.minimum(self.low - self.high, -1e-6)
        density = np.exp((power - 1) * self.high) * np.expm1(power * width)
        return np.nan_to_num(np.log(1 - share + share * density / np.expm1(width)))


def _log_sigmoid(values: np.ndarray) -> np.ndarray:
    return np.minimum(values, 0) - np.log1p(np.exp(-np.abs(values)))
