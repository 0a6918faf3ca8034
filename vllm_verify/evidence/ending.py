# SPDX-License-Identifier: Apache-2.0
"""Bets that the end token is held back, to pad the bill.

The prompt has the end token, so a repetition penalty lowers it too. The bet is
therefore only on its chance among the tokens that have come before, which the penalty
lowers alike. It is made only where the end token leads them, so no filter cuts it
and keeps another.
"""

import math

import numpy as np

from vllm_verify.policies.noise import LOGISTIC_SCALE, Noise
from vllm_verify.policies.policy import MAX_ODDS_PER_POSITION
from vllm_verify.scores.gaps import log_sum
from vllm_verify.scores.lists import Lists

# The bet: an answer ends this many times as often as it should.
HELD_BACK = 0.05


def log_gains_of_going_on(
    lists: Lists,
    is_end: np.ndarray,
    is_seen: np.ndarray,
    temperature: float,
    noise: Noise,
) -> np.ndarray:
    """[n] If a token that has come before was drawn, and it was no end token. The two
    masks are of the list's entries. To end instead has a gain of HELD_BACK."""
    spread = math.hypot(temperature, LOGISTIC_SCALE * noise.rms)
    end = np.where(is_end, lists.logprobs, -np.inf).max(1)
    others = np.where(is_seen & ~is_end, lists.logprobs, -np.inf)
    leads = end > np.maximum(others.max(1), lists.ceiling)
    # Few of the tail have come before, and each is at most at the ceiling.
    tail = np.minimum(lists.tail_range(spread)[1], lists.ceiling / spread + math.log(4))
    odds = np.exp(end / spread - np.logaddexp(log_sum(others / spread), tail))
    gains = np.minimum(1 + (1 - HELD_BACK) * odds, MAX_ODDS_PER_POSITION)
    return np.where(leads, np.log(gains), np.nan)
