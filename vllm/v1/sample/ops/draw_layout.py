# SPDX-License-Identifier: Apache-2.0
"""The arrays that enter and leave `deterministic_sample`."""

import re
import struct
from decimal import Decimal

import numpy as np

from vllm.v1.sample.deterministic_utils import MAX_LISTED, DrawRule

TAIL_ID = -2
UNUSED_ID = -1
LISTING_WIDTH = MAX_LISTED + 1

# The seed's characters; top_k; then temperature, top_p and min_p, each as a
# binary64, and as a decimal coefficient and exponent. See Params in csrc/.
_PARAMS = struct.Struct("=64sq" + "dqq" * 3)
PARAMS_WIDTH = _PARAMS.size // 8


def pack_draw_params(rule: DrawRule, base_seed: str) -> np.ndarray:
    """One request's row of `params`: int64[PARAMS_WIDTH]."""
    if not re.fullmatch("[0-9a-f]{64}", base_seed):
        raise ValueError("base_seed must be 64 lower-case hex characters")
    temperature = "0.0" if rule.greedy else rule.temperature
    if not rule.greedy and not 0.01 <= float(temperature) <= 2:
        raise ValueError(f"temperature must be 0 or in [0.01, 2], got {temperature}")
    top_p, min_p = rule.top_p or "1.0", rule.min_p or "0.0"
    if not (0 < float(top_p) <= 1 and 0 <= float(min_p) <= 1):
        raise ValueError("top_p must be in (0, 1] and min_p in [0, 1]")
    # A top_p of exactly 1 would still cut a list whose rounded sum reaches 1 early.
    if rule.top_p is not None and float(top_p) == 1:
        raise ValueError("a top_p that is off must be None")
    top_k = min(max(rule.top_k or 0, 0), 2**31 - 1)
    packed = _PARAMS.pack(
        base_seed.encode(), top_k, *_split(temperature), *_split(top_p), *_split(min_p)
    )
    return np.frombuffer(packed, dtype=np.int64).copy()


def _split(text: str) -> tuple[float, int, int]:
    value = float(text)
    if Decimal(text) != Decimal(repr(value)):
        raise ValueError(f"{text} is not the repr of a float")
    _, digits, exponent = Decimal(repr(value)).as_tuple()
    return value, int("".join(map(str, digits))), int(exponent)
