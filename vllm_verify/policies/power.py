# SPDX-License-Identifier: Apache-2.0
"""Forecasts how many tokens a policy needs to convict a swapped model."""

import math

import numpy as np

from vllm_verify.policies.fitting import SWAP_NATS
from vllm_verify.policies.noise import Noise
from vllm_verify.policies.policy import Policy
from vllm_verify.scores.errors import list_errors

_POSITIONS = 8192
_WIDTH = 32


@np.errstate(all="ignore")
def tokens_to_convict_a_swap(
    policy: Policy, found: Noise, uncertainty: np.ndarray
) -> int | None:
    """On average, at temperature 1, if the cheat reports the real model's logprobs.

    It simulates text that is as uncertain as the calibration's, in which each token
    is less likely than the one before by a fixed ratio. None means never.
    """
    rng = np.random.default_rng(0)
    chance = rng.choice(uncertainty, _POSITIONS).clip(1e-6, 1)
    ranks = rng.permuted(np.tile(np.arange(_WIDTH), (_POSITIONS, 1)), axis=1)
    real = ranks * np.log(chance / (2 - chance))[:, None]
    spread = math.hypot(SWAP_NATS, found.rms) / math.sqrt(2)
    through = np.exp(real + rng.normal(0, spread, real.shape)).cumsum(1)
    numbers = rng.random(_POSITIONS)
    drawn = (through > numbers[:, None] * through[:, -1:]).argmax(1)

    errors = list_errors(real, drawn, numbers)
    rate = policy.capped(policy.log_gains_on("draws", errors)).mean(axis=1).max()
    needed = math.log(len(policy.gamblers()) / policy.false_fraud_bound)
    return math.ceil(needed / rate) if rate > 0 else None
