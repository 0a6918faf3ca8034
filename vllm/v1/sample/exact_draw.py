# SPDX-License-Identifier: Apache-2.0
"""The contract's pipeline in native code, for callers that hold Python dicts.

The native core declines what it cannot be sure of, such as malformed input. Then,
and where it is not built, `decimal` gives the answer or the error.
"""

import importlib
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from vllm.v1.sample.deterministic_utils import DrawRule

core: Any
try:
    core = importlib.import_module("vllm._exact_draw")
except ModuleNotFoundError:
    core = None

NATIVE: bool = core is not None


def draw_tokens(
    positions: Sequence[Mapping[str, str | float] | None],
    rule: DrawRule,
    base_seed: str,
    first_position: int,
    allow_tail: bool,
) -> list[str | None]:
    """Draw at consecutive positions, with the GIL released once they are parsed.

    None stands for a position that is left to `decimal`.
    """
    try:
        seed = f"{base_seed}".encode()
    except UnicodeEncodeError:
        seed = None
    if not NATIVE or seed is None:
        return [None] * len(positions)
    rules = ((rule.temperature, rule.top_p, rule.top_k, rule.min_p),) * len(positions)
    packed = core.pack(tuple(positions), rules, allow_tail)
    drawn, _ = core.draw_packed(*packed, seed, first_position)
    indices = memoryview(drawn).cast("i").tolist()
    return [
        next(islice(logprobs, index, None)) if index >= 0 and logprobs else None
        for logprobs, index in zip(positions, indices, strict=True)
    ]
