# SPDX-License-Identifier: Apache-2.0
"""What an executor's own top logprobs say against it."""

import math

import numpy as np

from vllm_verify.policies.noise import Noise
from vllm_verify.policies.policy import Policy
from vllm_verify.scores.errors import ErrorRange
from vllm_verify.scores.gaps import log_sum

# The part of a stake that rides on logprobs which the tokens were drawn from.
STAKE = 0.1
# Tokens that were drawn in another way win on a list with no more chance than this.
_CHANCE_OF_WINNING = 1e-5
_LEAST_GREEDY_POSITIONS = 8
_ROUNDING = 1e-3
# Two models' errors are smaller among the tokens that both of them list.
_SWAP_NATS, _LEAST_FACTOR = 1.2, 1.25
# A dense model in FP8, with the usual margin.
_FP8_NATS = 0.6


def log10_evidence_of(errors: np.ndarray, noise: Noise) -> float:
    """That these errors, with NaN for none, are a swapped model's."""
    factors = np.array([1, max(_SWAP_NATS / noise.rms, _LEAST_FACTOR)])
    honest, swapped = noise.log_chances(ErrorRange(errors, errors), factors)
    return float(Policy.capped(swapped - honest).sum() / math.log(10))


def allowing_for_fp8(noise: Noise) -> Noise:
    """A bare answer cannot say that it is quantised, so any may be."""
    return noise.scaled(max(_FP8_NATS / noise.nats, 1))


def are_drawn_from(
    ids: np.ndarray, scaled: np.ndarray, tokens: np.ndarray, noise: np.ndarray | None
) -> bool:
    """Whether the tokens win on the reported lists, under the seed's [n, width] noise
    or greedily. That shows that these are the executor's real logprobs, and not a
    gateway's rubbish. A filter may have cut any entry below the token."""
    scaled = np.where(ids >= 0, np.nan_to_num(scaled, nan=-np.inf), -np.inf)
    is_token = ids == tokens[:, None]
    token = np.where(is_token, scaled, -np.inf).max(1, initial=-np.inf)
    rows = token > -np.inf
    scaled, is_token, token = scaled[rows], is_token[rows], token[rows, None]
    if noise is None:
        is_best = len(token) == len(tokens) and (scaled <= token + _ROUNDING).all()
        return bool(is_best) and len(token) >= _LEAST_GREEDY_POSITIONS
    rivals = np.where(scaled >= token, scaled, -np.inf)
    scores = rivals + noise[rows]
    own = np.where(is_token, scores, -np.inf).max(1, initial=-np.inf)
    if not len(own) or (scores.max(1) > own + _ROUNDING).any():
        return False
    return bool((token[:, 0] - log_sum(rivals)).sum() < math.log(_CHANCE_OF_WINNING))
