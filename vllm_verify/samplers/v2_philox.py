# SPDX-License-Identifier: Apache-2.0
"""The V2 runner up to vLLM 0.30: Triton's `rand`, keyed by `randint` of a position."""

import numpy as np

from vllm_verify.samplers.philox import philox

# Triton's, under which the largest int32 stays below 1.
_SCALE = np.float32(4.6566127342e-10)


def noise(seed: int, positions: np.ndarray, ids: np.ndarray) -> np.ndarray:
    keys = philox((positions, 0, 0, 0), seed)[0]
    signed = philox((ids, 0, 0, 0), keys)[0].view(np.int32)
    uniform = np.maximum(signed, ~signed).clip(min=1).astype(np.float32) * _SCALE
    return -np.log(-np.log1p(-uniform))
