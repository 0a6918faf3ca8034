# SPDX-License-Identifier: Apache-2.0
"""Logits to token and evidence, by the sampling contract."""

import torch

from vllm.v1.sample.ops.draw_layout import (
    PARAMS_WIDTH,
    TAIL_ID,
    UNUSED_ID,
    pack_draw_params,
)
from vllm.v1.sample.ops.draw_reference import reference_sample

__all__ = [
    "PARAMS_WIDTH",
    "TAIL_ID",
    "UNUSED_ID",
    "deterministic_sample",
    "pack_draw_params",
]


def deterministic_sample(
    logits: torch.Tensor,
    rows: torch.Tensor,
    params: torch.Tensor,
    positions: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw one token for each of `rows`, and say what it was drawn from.

    Tokens rank by logit and then by ascending id, and a filter keeps a prefix of
    that ranking: of tokens tied at its edge, the lowest ids stay.

    Args:
        logits: [B, V], after penalties and masks, before temperature. Not modified.
        rows: int64 [R], the rows of `logits` to draw.
        params: int64 [R, PARAMS_WIDTH], from `pack_draw_params`.
        positions: int64 [R], each token's index in its output.

    Returns:
        tokens: int64 [R].
        evidence: int64 [R, 65, 2] of (token id, logprob in millionths): the listed
            tokens by rank, then TAIL_ID if there is a tail, then UNUSED_ID. A row
            with a NaN, with +inf or with no finite logit has no entry and token 0.
    """
    return reference_sample(logits, rows, params, positions)
