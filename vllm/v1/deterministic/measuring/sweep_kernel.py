# SPDX-License-Identifier: Apache-2.0
"""`sweep.py`'s sums on a GPU: one launch, one read of the logits, and no copy."""

import torch

from vllm.triton_utils import tl, triton

BLOCK, NUM_WARPS = 4096, 16


# Triton reads annotations as its own types.
@triton.jit
def sweep_kernel(  # type: ignore[no-untyped-def]
    logits_ptr,
    row_stride,
    vocab_size,
    bounds_ptr,
    sums_ptr,
    counts_ptr,
    temperature,
    crowd_nats,
    NUM_CROWDS: tl.constexpr,
    NUM_BINS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    best = tl.load(bounds_ptr + 3 * row)
    ceiling = tl.load(bounds_ptr + 3 * row + 1)
    floor = tl.load(bounds_ptr + 3 * row + 2)
    total = tl.zeros((BLOCK,), tl.float32)
    kept = tl.zeros((BLOCK,), tl.float32)
    counts = tl.zeros((NUM_BINS,), tl.int32)
    for start in range(0, vocab_size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        logits = tl.load(
            logits_ptr + row * row_stride + ids, ids < vocab_size, -float("inf")
        )
        values = logits.to(tl.float32) - best
        nats = values - ceiling
        total += tl.exp(nats)
        if NUM_CROWDS:
            crowds = 1 - nats / crowd_nats
            crowds = tl.where(crowds < float("inf"), tl.minimum(crowds, NUM_CROWDS), 0)
            counts += tl.histogram(crowds.to(tl.int32), NUM_BINS)
        else:
            kept += tl.where(values >= floor, tl.exp(nats / temperature), 0)
    tl.store(sums_ptr + 2 * row, tl.sum(total))
    tl.store(sums_ptr + 2 * row + 1, tl.sum(kept))
    if NUM_CROWDS:
        tl.store(counts_ptr + NUM_BINS * row + tl.arange(0, NUM_BINS), counts)


def launch_sweep(
    logits: torch.Tensor,
    bounds: torch.Tensor,
    temperature: float = 1.0,
    num_crowds: int = 0,
    crowd_nats: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Gives the total, and either the kept weight or the crowds. `bounds` is a
    contiguous [n, 3]: best, ceiling, floor."""
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    num_bins = 1 << num_crowds.bit_length()  # Bin 0 takes the masked tokens.
    sums, counts = (bounds.new_empty(len(logits), width) for width in (2, num_bins))
    sweep_kernel[(len(logits),)](
        logits,
        logits.stride(0),
        logits.shape[1],
        bounds,
        sums,
        counts,
        temperature,
        crowd_nats,
        NUM_CROWDS=num_crowds,
        NUM_BINS=num_bins,
        BLOCK=BLOCK,
        num_warps=NUM_WARPS,
    )
    return sums[:, :1], sums[:, 1:], counts[:, 1 : 1 + num_crowds]
