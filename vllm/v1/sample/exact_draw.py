# SPDX-License-Identifier: Apache-2.0
"""The contract's pipeline in native code, for callers that hold Python dicts.

The native core declines what it cannot be sure of, such as malformed input. Then,
and where it is not built, `decimal` gives the answer or the error.
"""

import importlib
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from vllm.v1.sample import deterministic_utils
from vllm.v1.sample.deterministic_utils import DrawRule

core: Any
try:
    core = importlib.import_module("vllm._exact_draw")
except ModuleNotFoundError:
    core = None

NATIVE: bool = core is not None


def logprobs_to_weights(
    logprobs: Mapping[str, str | float],
    temperature: str,
    top_p: str | None = None,
    top_k: int | None = None,
    min_p: str | None = None,
) -> dict[str, int]:
    """Return the kept tokens, in order, with weights that sum to WEIGHT_SCALE."""
    rule = (temperature, top_p, top_k, min_p)
    if NATIVE:
        drawn, weights = core.draw_packed(
            *core.pack((logprobs,), (rule,), True), b"", 0
        )
        if _int32s(drawn)[0] >= 0:
            by_token = dict(zip(logprobs, _int32s(weights), strict=True))
            return {t: by_token[t] for t in sorted(by_token) if by_token[t] >= 0}
    return deterministic_utils.logprobs_to_weights(logprobs, *rule)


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
    return [
        next(islice(logprobs, index, None)) if index >= 0 and logprobs else None
        for logprobs, index in zip(positions, _int32s(drawn), strict=True)
    ]


def _int32s(array: bytearray) -> list[int]:
    return memoryview(array).cast("i").tolist()
