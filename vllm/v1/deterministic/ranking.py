# SPDX-License-Identifier: Apache-2.0
"""The best few of each row, in one pass over the vocabulary."""

import math

import torch


def top(values: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`values.topk(count)` for [n, vocab], but for the order of ties.

    The best `count` lie in the best `count` groups, so only those are read again.
    """
    width = values.shape[1]
    group_size = math.isqrt(width // count)
    if group_size < 4:
        return values.topk(min(count, width))
    # Members are num_groups apart, which makes their maximum a vector operation.
    num_groups = width // group_size
    grouped = num_groups * group_size
    best = values[:, :grouped].unflatten(1, (group_size, num_groups)).amax(1)
    groups = best.topk(count, sorted=False).indices
    offsets = torch.arange(0, grouped, num_groups, device=values.device)
    ids = (groups[:, :, None] + offsets).flatten(1)
    if grouped < width:
        rest = torch.arange(grouped, width, device=values.device)
        ids = torch.cat((ids, rest.expand(len(ids), -1)), dim=1)
    found, order = values.gather(1, ids).topk(count)
    return found, ids.gather(1, order)
