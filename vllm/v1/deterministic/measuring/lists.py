# SPDX-License-Identifier: Apache-2.0
"""Reduces processed logits to the judge's lists, for an answer with no artifact."""

import math

import torch
import torch.nn.functional as F

from vllm.v1.deterministic.ranking import top
from vllm.v1.sample.measurements import CROWD_NATS, LIST_WIDTH, NUM_CROWDS


def measure_lists(
    logits: torch.Tensor, raw: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    """`logits` are after penalties and masks, and `raw` before. `ids` are the reported
    tokens, then more to give the logprobs of. See `unpack_lists`."""
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    head, head_ids = top(logprobs, LIST_WIDTH)
    own = unshaped = logprobs.gather(1, ids)
    if raw is not logits:  # Only the gaps between them are used.
        unshaped = raw.gather(1, ids).float() - raw.amax(1, keepdim=True)
    # The rest are counted by their depth below the head. Masked ones go to crowd 0.
    depths = logprobs.scatter_(1, head_ids, -math.inf).sub_(head[:, -1:])
    crowds = (
        depths.mul_(-1 / CROWD_NATS).add_(1).nan_to_num_(0, 0).clamp_(0, NUM_CROWDS)
    )
    counts = head.new_zeros(len(head), NUM_CROWDS + 1)
    counts.scatter_add_(1, crowds.int(), head.new_ones(1, 1).expand_as(crowds))
    short = (0, LIST_WIDTH - head.shape[1])
    columns = (
        own[:, :1],
        F.pad(head_ids, short, value=-1).float(),
        F.pad(head, short, value=-math.inf),
        counts[:, 1:],
        torch.stack((own[:, 1:], unshaped[:, 1:]), 2).flatten(1),
    )
    return torch.cat(columns, 1)
