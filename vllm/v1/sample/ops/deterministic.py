# SPDX-License-Identifier: Apache-2.0
"""Logits to token and listing, by the sampling contract."""

import warnings

import torch

from vllm.v1.sample.exact_draw import NATIVE
from vllm.v1.sample.ops import draw_kernels as kernels
from vllm.v1.sample.ops.draw_layout import PARAMS_WIDTH


def deterministic_sample(
    logits: torch.Tensor,
    rows: torch.Tensor,
    params: torch.Tensor,
    positions: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw one token for each of `rows`, and say what it was drawn from.

    On CUDA this queues one kernel on the current stream, and does not wait for it.
    On a device with no kernel it waits, so a CUDA graph must ask `launcher` first.

    Tokens rank by logit and then by ascending id, and a filter keeps a prefix of
    that ranking: of tokens tied at its edge, the lowest ids stay.

    Args:
        logits: [B, V], after penalties and masks, before temperature. Not modified.
        rows: int64 [R], the rows of `logits` to draw.
        params: int64 [R, PARAMS_WIDTH], from `pack_draw_params`.
        positions: int64 [R], each token's index in its output.

    Returns:
        tokens: int64 [R].
        listing: int64 [R, 65, 2] of (token id, logprob in millionths): the listed
            tokens by rank, then TAIL_ID if there is a tail, then UNUSED_ID. A row
            with a NaN, with +inf or with no finite logit has no entry and token 0.
            So has a row that `logits` lacks, such as -1, and it costs nothing.
    """
    inputs = logits, rows, params, positions
    _check_inputs(*inputs)
    if not NATIVE:
        raise RuntimeError("the exact draw is not built: run `make setup`")
    if launch := kernels.launcher(logits.device):
        return kernels.run_kernel(launch, *inputs)

    warnings.warn(
        f"the exact draw is not built for {logits.device.type}: every step waits "
        "while its logits are copied to the host",
        stacklevel=1,
    )
    tokens, listing = deterministic_sample(*(tensor.cpu() for tensor in inputs))
    return tokens.to(logits.device), listing.to(logits.device)


def _check_inputs(
    logits: torch.Tensor,
    rows: torch.Tensor,
    params: torch.Tensor,
    positions: torch.Tensor,
) -> None:
    """The kernels take raw pointers, so they rely on all of this."""
    if logits.dim() != 2 or not 0 < logits.shape[1] <= kernels.MAX_VOCABULARY:
        raise ValueError(
            f"logits must be [B, V] with V from 1 to {kernels.MAX_VOCABULARY}, "
            f"got {list(logits.shape)}"
        )
    if logits.dtype not in kernels.LOGIT_TYPES:
        raise ValueError(
            f"logits must be float32, bfloat16 or float16, got {logits.dtype}"
        )
    count = rows.numel()
    for name, tensor, shape in (
        ("rows", rows, (count,)),
        ("params", params, (count, PARAMS_WIDTH)),
        ("positions", positions, (count,)),
    ):
        if (tensor.dtype, tensor.shape, tensor.device) != (
            torch.int64,
            shape,
            logits.device,
        ):
            raise ValueError(
                f"{name} must be int64 {list(shape)} on {logits.device}, "
                f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )
