# SPDX-License-Identifier: Apache-2.0
"""The V2 runner since vLLM 0.31: MurmurHash3 of the seed, a position and an id."""

import numpy as np

_BELOW_ONE = 1 - 2**-24


def noise(seed: int, positions: np.ndarray, ids: np.ndarray) -> np.ndarray:
    state = np.zeros(1, np.uint32)
    high, low = (np.array([word], np.uint32) for word in divmod(seed, 2**32))
    for word in low, high, positions, ids:
        word = _rotated(word * 0xCC9E2D51, 15) * 0x1B873593
        state = _rotated(state ^ word, 13) * 5 + 0xE6546B64
    state ^= 16
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        state = (state ^ state >> shift) * factor
    state ^= state >> 16
    uniform = ((state + 0.5) * 2**-32).astype(np.float32).clip(max=_BELOW_ONE)
    return -np.log(-np.log1p(-uniform))


def _rotated(words: np.ndarray, bits: int) -> np.ndarray:
    return words << bits | words >> 32 - bits
