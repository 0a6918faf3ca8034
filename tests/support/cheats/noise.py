# SPDX-License-Identifier: Apache-2.0
"""Simulated honest noise, with the shape of that recorded on production fleets."""

import math

import numpy as np
import torch

# The root mean square error in the gap between the top two logits, over two honest
# answers of MiniMax-M2.7 in FP8 (1.15 and 0.74), each checked on another kind of
# GPU. From Gonka's public test data, gonka-ai/gonka.
RECORDED_NATS = 0.97

_TOKEN_DEGREES_OF_FREEDOM = 8
_POSITION_SPREAD = 0.25
_ANSWER_SPREAD = 0.1
_STRETCH_SPREAD = 0.2
_STRETCH_LENGTH = 24


def with_noise(
    executor: torch.Tensor,
    validator: torch.Tensor,
    nats: float,
    rng: np.random.Generator,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Both parties' logits, each with half of the noise.

    It is not the policy's model, on purpose. Each logit's error has Student's
    tails, and its size varies by position, by stretch and by answer.
    """
    if not nats:
        return executor, validator
    sizes = error_sizes(len(executor), nats, rng)[:, None]
    first, second = torch.from_numpy(sizes * unit_errors((2, *executor.shape), rng))
    return executor + first.float(), validator + second.float()


def error_sizes(length: int, nats: float, rng: np.random.Generator) -> np.ndarray:
    """[length] Of one party's error in one logit, along an answer."""

    def spread(sigma: float, count: int) -> np.ndarray:
        return rng.lognormal(-(sigma**2), sigma, count)  # Its mean square is 1.

    stretches = spread(_STRETCH_SPREAD, length // _STRETCH_LENGTH + 2)
    start = rng.integers(_STRETCH_LENGTH)
    sizes = stretches.repeat(_STRETCH_LENGTH)[start : start + length]
    sizes *= spread(_POSITION_SPREAD, length)
    return sizes * nats * rng.uniform(1 - _ANSWER_SPREAD, 1 + _ANSWER_SPREAD) / 2


def unit_errors(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    exemptions = _TOKEN_DEGREES_OF_FREEDOM
    return rng.standard_t(exemptions, shape) / math.sqrt(exemptions / (exemptions - 2))
