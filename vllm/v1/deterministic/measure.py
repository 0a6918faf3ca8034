# SPDX-License-Identifier: Apache-2.0
"""Reduces processed logits to Measurements. Prefill and forced decode share it."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.deterministic.filters import FilterEdges
from vllm.v1.sample.deterministic_utils import MAX_LISTED, DrawRule
from vllm.v1.sample.measurements import EDGE_SLACK_NATS, EDGE_SLACK_TOP_P


def measure(
    logits: torch.Tensor, rule: DrawRule, tokens: np.ndarray, listed: np.ndarray
) -> torch.Tensor:
    """Return packed Measurements for [n, vocab] logits.

    Args:
        logits: After penalties and masks, before temperature.
        rule: The request's temperature and filters.
        tokens: [n] The reported tokens.
        listed: [n, width] The ids that the executor listed, padded with -1.
    """
    rule = rule.for_scoring()
    temperature, top_p = float(rule.temperature), float(rule.top_p or 1)
    device = logits.device
    # Padding repeats a listed id, so it changes no set.
    padded = np.where(listed >= 0, listed, listed[:, :1])
    padded = np.where(padded >= 0, padded, tokens[:, None])
    token_ids = async_tensor_h2d(tokens[:, None].astype(np.int64), device)
    listed_ids = async_tensor_h2d(padded.astype(np.int64), device)

    logprobs = logits.log_softmax(1, dtype=torch.float32)
    head, head_ids = logprobs.topk(min(MAX_LISTED, logprobs.shape[1]))
    short = (0, MAX_LISTED - head.shape[1])
    edges = FilterEdges(logprobs, rule)
    unlisted = (logprobs / temperature).scatter_(1, listed_ids, -math.inf)
    tail = unlisted.masked_fill(logprobs < edges.edge(top_p), -math.inf)

    interval = logprobs.new_full((len(tokens), 2), math.nan)
    in_tail = np.flatnonzero((listed != tokens[:, None]).all(axis=1))
    if len(in_tail):
        slack = EDGE_SLACK_TOP_P if rule.top_p else 0
        rows = async_tensor_h2d(in_tail, device)
        interval[rows] = _tail_interval(
            unlisted[rows].softmax(1),
            token_ids[rows],
            logprobs[rows] >= edges.edge(top_p - slack)[rows] + EDGE_SLACK_NATS,
            logprobs[rows] >= edges.edge(top_p + slack)[rows] - EDGE_SLACK_NATS,
        )

    columns = (
        logprobs.gather(1, token_ids),
        edges.survivors,
        temperature * tail.logsumexp(1, keepdim=True),
        interval,
        F.pad(head_ids, short, value=-1).float(),
        F.pad(head, short, value=-math.inf),
        logprobs.gather(1, listed_ids),
    )
    return torch.cat(columns, dim=1)


def _tail_interval(
    weights: torch.Tensor,
    token_ids: torch.Tensor,
    surely_kept: torch.Tensor,
    maybe_kept: torch.Tensor,
) -> torch.Tensor:
    """The widest [low, high] that the token can span in the tail's CDF."""
    ids = torch.arange(weights.shape[1], device=weights.device)
    before, after = ids < token_ids, ids > token_ids
    own = weights.gather(1, token_ids)

    def mass(members: torch.Tensor) -> torch.Tensor:
        return (weights * members).sum(1, keepdim=True)

    least_before = mass(surely_kept & before)
    most_through = mass(maybe_kept & before) + own
    low = least_before / (least_before + own + mass(maybe_kept & after))
    high = most_through / (most_through + mass(surely_kept & after))
    possible = maybe_kept.gather(1, token_ids) & (own > 0)
    return torch.cat((low, high), dim=1).masked_fill_(~possible, math.nan)
