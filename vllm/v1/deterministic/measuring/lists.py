# SPDX-License-Identifier: Apache-2.0
"""Reduces processed logits to the judge's lists, for an answer with no artifact."""

import math

import torch
import torch.nn.functional as F

from vllm.v1.deterministic.measuring.sweep import count_rest, left_out
from vllm.v1.deterministic.ranking import top
from vllm.v1.sample.measurements import LIST_WIDTH


def measure_lists(
    logits: torch.Tensor, ids: torch.Tensor, unshaped: torch.Tensor | None = None
) -> torch.Tensor:
    """`logits` are after penalties and masks. `ids` are the reported tokens, then more
    to give the logprobs of. `unshaped` is their `gaps` before penalties and bias, if
    there were any. See `unpack_lists`."""
    head, head_ids = top(logits, LIST_WIDTH)
    best = head[:, :1].float()
    head = head - best
    with left_out(logits, head_ids):
        rest, counts = count_rest(logits, best, head[:, -1:])
    total = torch.cat((head, rest), 1).logsumexp(1, keepdim=True)
    own = logits.gather(1, ids) - best - total
    unshaped = own if unshaped is None else unshaped
    short = (0, LIST_WIDTH - head.shape[1])
    columns = (
        own[:, :1],
        F.pad(head_ids, short, value=-1).float(),
        F.pad(head - total, short, value=-math.inf),
        counts,
        torch.stack((own[:, 1:], unshaped[:, 1:]), 2).flatten(1),
    )
    return torch.cat(columns, 1)


def gaps(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """How far below their row's best these ids are. The judge needs no more of them."""
    return logits.gather(1, ids).float() - logits.amax(1, keepdim=True)
