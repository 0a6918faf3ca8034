# SPDX-License-Identifier: Apache-2.0
"""One position's weights from the native core, or from `decimal` if it declines."""

from collections.abc import Mapping

from vllm.v1.sample import deterministic_utils, exact_draw


def logprobs_to_weights(
    logprobs: Mapping[str, str | float],
    temperature: str,
    top_p: str | None = None,
    top_k: int | None = None,
    min_p: str | None = None,
) -> dict[str, int]:
    """Return the kept tokens, in order, with weights that sum to WEIGHT_SCALE."""
    rule = (temperature, top_p, top_k, min_p)
    if exact_draw.NATIVE:
        core = exact_draw.core
        drawn, weights = core.draw_packed(
            *core.pack((logprobs,), (rule,), True), b"", 0
        )
        if _int32s(drawn)[0] >= 0:
            by_token = dict(zip(logprobs, _int32s(weights), strict=True))
            return {t: by_token[t] for t in sorted(by_token) if by_token[t] >= 0}
    return deterministic_utils.logprobs_to_weights(logprobs, *rule)


def _int32s(array: bytearray) -> list[int]:
    return memoryview(array).cast("i").tolist()
