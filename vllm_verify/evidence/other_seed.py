# SPDX-License-Identifier: Apache-2.0
"""The bet that the executor drew with other random numbers than the seed's.

Logistic errors in the gaps make an honest choice a softmax of the seeded scores. With
other numbers the choice does not depend on the seed's noise at all. Each position's
gain is the ratio of those two chances, given what a short list cannot bound:

- Given that the token is one of the likeliest few, the bet is on which one.
- Given any other token, the bet is on the noise, which favours it if it really won.
  That holds however unlikely the token is, so a filter may have cut it from the list.
"""

import math

import numpy as np

from vllm_verify.policies.noise import LOGISTIC_SCALE, Noise
from vllm_verify.scores.gaps import log_sum
from vllm_verify.scores.margins import Finalists

# Evenly spread noise for a token and four rivals: a lattice of 61 points. It leaves out
# the extremes, which only lowers the gain.
_LATTICE = (np.outer(np.arange(61), (1, 11, 17, 24, 39)) + (0, 20, 41, 9, 30)) % 61
_GUMBELS = -np.log(-np.log((_LATTICE + 0.5) / 61)).astype(np.float32)


def log_gains(
    finalists: Finalists, temperature: float, noise: Noise, applies: np.ndarray
) -> np.ndarray:
    """[n] 0 where `applies` is false."""
    scales = (noise.sizes(np.ones(1)) * LOGISTIC_SCALE).astype(np.float32)
    honest, other = np.zeros((*scales.shape, len(applies))), np.zeros(len(applies))
    has_choice = np.isfinite(finalists.values).sum(1) > 1
    is_finalist = finalists.is_token.any(1)
    for rows, bet in (is_finalist & has_choice, _on_which), (~is_finalist, _on_luck):
        if not rows.any():
            continue
        chosen = Finalists(*(array[rows] for array in finalists))
        honest[..., rows], other[rows] = bet(chosen, temperature, scales)
    return other * applies - noise.in_turn(honest[..., applies], applies)[0]


def _on_which(
    finalists: Finalists, temperature: float, scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    values, noise, _, is_token, _, _ = finalists
    blocking = finalists.blocking(values, noise[:, None] - noise[..., None])
    blocking = np.where(np.eye(values.shape[1], dtype=bool), -np.inf, blocking)
    usual = scales.min()
    other = values / math.hypot(temperature, usual)
    other -= log_sum(other)[:, None]
    # A quieter executor gives the winner more often, so the winner must never gain.
    may_win = (blocking.max(2) <= 0) & (values > -np.inf)
    is_fair = ~(may_win & (other > _log_chance(blocking, usual))).any(1)
    rows, own = np.arange(len(values)), is_token.argmax(1)
    honest = _log_chance(blocking[rows, own], scales[..., None, None])
    return honest * is_fair, other[rows, own] * is_fair


def _on_luck(
    finalists: Finalists, temperature: float, scales: np.ndarray
) -> tuple[np.ndarray, float]:
    width, token = finalists.values.shape[1], finalists.token[:, None]
    own = finalists.noise - finalists.token_noise[:, None]
    others = temperature * (_GUMBELS[:, 1 : 1 + width] - _GUMBELS[:, :1])
    given, usual = (
        _log_chance(finalists.blocking(token, leads), scales[..., None, None, None])
        for leads in (own[:, None], others)
    )
    return given[..., 0] - log_sum(usual) + math.log(len(others)), 0


def _log_chance(blocking: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """That errors get a token past all its rivals, which are on the last axis."""
    odds = np.exp((blocking / scale).clip(-60, 60))
    # numpy is slow to sum along so short an axis.
    return -np.log1p(sum(odds[..., rival] for rival in range(odds.shape[-1])))
