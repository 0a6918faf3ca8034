# SPDX-License-Identifier: Apache-2.0
"""Reduces processed logits to Measurements. Prefill and forced decode share it."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.deterministic.filters import FilterEdges, set_logprob_
from vllm.v1.deterministic.ranking import top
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
        listed: [n, width] The ids that the executor listed. Negative ones are padding.
    """
    rule = rule.for_scoring()
    temperature, top_p = float(rule.temperature), float(rule.top_p or 1)
    device = logits.device
    # Padding repeats a listed id, so it changes no set.
    padded = np.where(listed >= 0, listed, listed[:, :1])
    padded = np.where(padded >= 0, padded, tokens[:, None])
    in_tail = np.flatnonzero((listed != tokens[:, None]).all(axis=1))
    # One upload for all three.
    uploaded = np.concatenate((tokens, padded.ravel(), in_tail), dtype=np.int64)
    token_ids, listed_ids, rows = async_tensor_h2d(uploaded, device).split(
        (len(tokens), padded.size, len(in_tail))
    )
    token_ids, listed_ids = token_ids[:, None], listed_ids.view(padded.shape)

    logprobs = logits.log_softmax(1, dtype=torch.float32)
    # A small top_k keeps nothing but the best tokens, and those tied with the last.
    keeps_few = (rule.top_k or math.inf) <= MAX_LISTED
    ranked, ranked_ids = top(logprobs, MAX_LISTED * (2 if keeps_few else 1))
    head, head_ids = ranked[:, :MAX_LISTED], ranked_ids[:, :MAX_LISTED]
    short = (0, MAX_LISTED - head.shape[1])
    edges = FilterEdges(logprobs, rule, ranked)

    interval = logprobs.new_full((len(tokens), 2), math.nan)
    if len(in_tail):
        slack = EDGE_SLACK_TOP_P if rule.top_p else 0
        unlisted = logprobs[rows].scatter_(1, listed_ids[rows], -math.inf)
        interval[rows] = _tail_interval(
            (unlisted / temperature).softmax(1),
            token_ids[rows],
            unlisted >= edges.edge(top_p - slack, rows) + EDGE_SLACK_NATS,
            unlisted >= edges.edge(top_p + slack, rows) - EDGE_SLACK_NATS,
        )

    token, at_listed = logprobs.gather(1, token_ids), logprobs.gather(1, listed_ids)
    edge = edges.edge(top_p)
    # From here on `logprobs` is overwritten, which saves copies of its size.
    unlisted = logprobs.scatter_(1, listed_ids, -math.inf)
    if keeps_few:
        unlisted = unlisted.gather(1, ranked_ids)
    if rule.top_k or rule.top_p or rule.min_p:
        unlisted.masked_fill_(unlisted < edge, -math.inf)
    tail = set_logprob_(unlisted, temperature)

    columns = (
        token,
        edges.survivors,
        tail,
        interval,
        edge,
        F.pad(head_ids, short, value=-1).float(),
        F.pad(head, short, value=-math.inf),
        at_listed,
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
