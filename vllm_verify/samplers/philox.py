# SPDX-License-Identifier: Apache-2.0
"""Philox4x32-10, the generator of cuRAND and Triton. numpy has only the 64-bit one."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

_WORD = 2**32 - 1
_ROUNDS = 10


def philox(counter: Sequence[ArrayLike], key: ArrayLike) -> np.ndarray:
    """uint32 [4, ...] from a counter's four words and a 64-bit key, which broadcast."""
    words: list[np.ndarray] = [np.array(w, np.uint64, ndmin=1) for w in counter]
    a, b, c, d = words
    key = np.array(key, np.uint64, ndmin=1)
    halves: list[np.ndarray] = [key & _WORD, key >> 32]
    low, high = halves
    for _ in range(_ROUNDS):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = right >> 32 ^ b ^ low, left >> 32 ^ d ^ high
        b, d = right & _WORD, left & _WORD
        low, high = low + 0x9E3779B9 & _WORD, high + 0xBB67AE85 & _WORD
    return np.array([a, b, c, d], np.uint32)
