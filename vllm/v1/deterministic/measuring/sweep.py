# SPDX-License-Identifier: Apache-2.0
"""The second pass over the vocabulary: it sums the tokens that a list leaves out.

The first, `top`, has found each row's `best` logit. All else is float32 nats relative
to that, and [n, 1]. No token that is left is above `ceiling`. On a GPU one kernel does
the pass, and the torch code here is its reference.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vllm.v1.deterministic.filters import is_at_least, weights_
from vllm.v1.deterministic.measuring.memory import slabs
from vllm.v1.deterministic.measuring.sweep_kernel import launch_sweep
from vllm.v1.sample.measurements import CROWD_NATS, NUM_CROWDS

Pair = tuple[torch.Tensor, torch.Tensor]


def below_best(logits: torch.Tensor, best: torch.Tensor) -> torch.Tensor:
    """`logits - best`, which on a CPU would make two copies if their types differ."""
    return logits.to(torch.float32, copy=True).sub_(best)


@contextmanager
def left_out(logits: torch.Tensor, ids: torch.Tensor) -> Iterator[None]:
    """Masks [n, any] ids for a while, which saves a copy of the logits."""
    # Not scatter_, which on a CPU copies all of a 16-bit tensor to float32.
    cells = torch.arange(len(ids), device=ids.device)[:, None], ids
    own = logits.gather(1, ids)
    logits.index_put_(cells, logits.new_full((), -math.inf))
    try:
        yield
    finally:
        logits.index_put_(cells, own)


def count_rest(logits: torch.Tensor, best: torch.Tensor, ceiling: torch.Tensor) -> Pair:
    """The log of their mass, and [n, NUM_CROWDS] counts by depth below `ceiling`."""
    origin = ceiling.nan_to_num(neginf=0)
    if uses_kernel(logits):
        bounds = torch.cat((best, origin, origin), 1)
        total, _, counts = launch_sweep(logits, bounds, 1.0, NUM_CROWDS, CROWD_NATS)
    else:
        total, counts = torch.empty_like(best), best.new_empty(len(best), NUM_CROWDS)
        for rows in slabs(logits):
            nats = below_best(logits[rows], best[rows]).sub_(origin[rows])
            counts[rows] = _count_crowds(nats)
            total[rows] = weights_(nats, 1).sum(1, keepdim=True)
    return ceiling + total.log(), counts


def weigh_rest(
    logits: torch.Tensor,
    best: torch.Tensor,
    ceiling: torch.Tensor,
    temperature: float = 1,
    floor: torch.Tensor | None = None,
) -> Pair:
    """The log of their mass, and T * log(sum(exp(nats / T))) from `floor` up."""
    origin = ceiling.nan_to_num(neginf=0)
    if uses_kernel(logits):
        floor = torch.full_like(best, -math.inf) if floor is None else floor
        bounds = torch.cat((best, origin, floor), 1)
        total, kept, _ = launch_sweep(logits, bounds, float(temperature))
    else:
        total = torch.empty_like(best)
        kept = total if floor is None and temperature == 1 else torch.empty_like(best)
        for rows in slabs(logits):
            nats = below_best(logits[rows], best[rows])
            is_kept = None if floor is None else is_at_least(nats, floor[rows])
            nats.sub_(origin[rows])
            weights = weights_(nats if temperature == 1 else nats.clone(), 1)
            total[rows] = weights.sum(1, keepdim=True)
            if temperature != 1:
                weights = weights_(nats, temperature)
            if is_kept is not None:
                weights.mul_(is_kept)
            if kept is not total:
                kept[rows] = weights.sum(1, keepdim=True)
    return ceiling + total.log(), ceiling + temperature * kept.log()


def uses_kernel(logits: torch.Tensor) -> bool:
    return logits.is_cuda


def compile_sweeps(vocab_size: int, device: torch.device, dtype: torch.dtype) -> None:
    """At start-up, or the first validation would hold up every other request."""
    logits = torch.zeros(1, vocab_size, dtype=dtype, device=device)
    zero = logits[:, :1].float()
    if uses_kernel(logits):
        count_rest(logits, zero, zero)
        weigh_rest(logits, zero, zero)


def _count_crowds(nats: torch.Tensor) -> torch.Tensor:
    # Masked tokens go to crowd 0, which is dropped.
    crowds = torch.rsub(nats, 1, alpha=1 / CROWD_NATS)
    crowds = crowds.nan_to_num_(0, 0).clamp_(0, NUM_CROWDS).short()
    return torch.stack([row.bincount(minlength=NUM_CROWDS + 1)[1:] for row in crowds])
