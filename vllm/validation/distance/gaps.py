# SPDX-License-Identifier: Apache-2.0
"""Distances in probability that a low temperature cannot blow up.

Honest noise is a small shift in nats. Divided by a low temperature, it can move
nearly all of a position's probability. So a distance counts for at most a quarter of
the shift that would close it, which is what that shift can move at temperature 1.
"""

import math

import numpy as np


def capped(probability: float, nats: float) -> float:
    return float(max(min(probability, nats / 4), 0))


def log_odds(probability: float) -> float:
    if 0 < probability < 1:
        return math.log(probability / (1 - probability))
    return math.inf if probability >= 1 else -math.inf


def draw_gap(
    scaled: np.ndarray, index: int, number: float, temperature: float
) -> float:
    """How far the random number is from picking entry `index` of tempered logprobs."""
    if scaled.max() == -math.inf:
        return 1.0
    for split, sign in (index, 1), (index + 1, -1):
        edge = np.logaddexp.reduce(scaled[:split]) - np.logaddexp.reduce(scaled[split:])
        if (shift := sign * (edge - log_odds(number))) > 0:
            distance = abs((1 + math.tanh(edge / 2)) / 2 - number)
            return capped(distance, temperature * shift)
    return 0.0


def greedy_gap(margin: float) -> float:
    """The margin in nats to the validator's best token, on the draw gap's scale."""
    return math.tanh(margin / 2) / 2


def tail_gap(low: float, high: float, number: float) -> float:
    """How far the number lies outside [low, high], or 1 with no interval."""
    return 1.0 if math.isnan(low) else max(low - number, number - high, 0.0)
