# SPDX-License-Identifier: Apache-2.0
"""Reduces processed logits to Measurements. Prefill and forced decode share it."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.deterministic.filters import FilterEdges, is_at_least, set_logprob
from vllm.v1.deterministic.measuring.memory import slabs
from vllm.v1.deterministic.measuring.sweep import below_best, left_out, weigh_rest
from vllm.v1.deterministic.measuring.top_p import cut_at_top_p, sorts_candidates
from vllm.v1.deterministic.ranking import top
from vllm.v1.sample.deterministic_utils import MAX_LISTED, DrawRule
from vllm.v1.sample.measurements import EDGE_SLACK_NATS, EDGE_SLACK_TOP_P

# A top_k up to this is found by the pass that ranks the head.
_MOST_RANKED = 512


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
    temperature = float(rule.temperature)
    token_ids, listed_ids, is_repeat, in_tail = _upload(tokens, listed, logits.device)

    # A small top_k keeps nothing but the best tokens, and those tied with the last.
    top_k = rule.top_k or math.inf
    keeps_few, is_ranked = top_k <= MAX_LISTED, top_k <= _MOST_RANKED
    count = MAX_LISTED + max(int(top_k), MAX_LISTED) if is_ranked else MAX_LISTED
    ranked, ranked_ids = top(logits, max(count, listed.shape[1] + 1))
    # Until the end, values are nats relative to this.
    best = ranked[:, :1].float()
    ranked = ranked - best
    at_listed = logits.gather(1, listed_ids) - best
    distinct = at_listed.masked_fill(is_repeat, -math.inf)

    survivors = edges = None
    top_p = float(rule.top_p or 1)
    sorts = top_p < 1 and not rule.top_k and sorts_candidates(logits)
    if is_ranked:
        edge, survivors = _cut(ranked, rule, ranked)
    elif rule.top_k or (top_p < 1 and not sorts):
        cuts = [
            _cut(below_best(logits[s], best[s]), rule, ranked[s]) for s in slabs(logits)
        ]
        edge, survivors = map(torch.cat, zip(*cuts, strict=True))
    else:
        edge = FilterEdges(ranked, rule, ranked).edge(1)

    with left_out(logits, listed_ids):
        unlisted = logits.gather(1, ranked_ids) - best
        ceiling = unlisted.amax(1, keepdim=True)
        if keeps_few:
            rest, _ = weigh_rest(logits, best, ceiling)
            tail = set_logprob(_kept(unlisted[:, : 2 * MAX_LISTED], edge), temperature)
        else:
            has_edge = survivors is not None or rule.min_p
            floor = edge if has_edge else None
            rest, tail = weigh_rest(logits, best, ceiling, temperature, floor)
        if survivors is None:
            kept = torch.cat((_kept(distinct, edge), tail), 1)
            survivors = set_logprob(kept, temperature)
        if sorts:
            top_ps = top_p, *_with_slack(rule)
            edges, tail = cut_at_top_p(
                logits, distinct, best, edge, survivors, temperature, top_ps
            )
            edge = edges[:, :1]
    total = set_logprob(torch.cat((distinct, rest), 1), 1)

    interval = best.new_full((len(tokens), 2), math.nan)
    for slab in slabs(logits, len(in_tail)):
        rows = in_tail[slab]
        values = logits.index_select(0, rows).float().sub_(best[rows])
        outer = _outer_edges(values, rule) if edges is None else edges[rows, 1:]
        interval[rows] = _place_in_tail(
            values, temperature, outer, token_ids[rows], listed_ids[rows]
        )

    head, head_ids = ranked[:, :MAX_LISTED], ranked_ids[:, :MAX_LISTED]
    short = (0, MAX_LISTED - head.shape[1])
    columns = (
        torch.cat((logits.gather(1, token_ids) - best, survivors, tail), 1) - total,
        interval,
        edge - total,
        F.pad(head_ids, short, value=-1).float(),
        F.pad(head - total, short, value=-math.inf),
        at_listed - total,
    )
    return torch.cat(columns, dim=1)


def _upload(
    tokens: np.ndarray, listed: np.ndarray, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """In one copy: the tokens, the listed ids, which of those repeat an earlier one,
    and the rows whose token is not listed."""
    # Padding repeats a listed id, so it changes no set.
    padded = np.where(listed >= 0, listed, listed[:, :1])
    padded = np.where(padded >= 0, padded, tokens[:, None])
    order = padded.argsort(axis=1, kind="stable")
    steps = np.diff(np.take_along_axis(padded, order, 1), prepend=-1)
    is_repeat = np.empty(padded.shape, dtype=bool)
    np.put_along_axis(is_repeat, order, steps == 0, 1)
    in_tail = np.flatnonzero((listed != tokens[:, None]).all(axis=1))
    parts = tokens, padded.ravel(), is_repeat.ravel(), in_tail
    uploaded = async_tensor_h2d(np.concatenate(parts, dtype=np.int64), device)
    token_ids, ids, repeats, rows = uploaded.split(list(map(len, parts)))
    return (
        token_ids[:, None],
        ids.view(padded.shape),
        repeats.view(padded.shape) > 0,
        rows,
    )


def _cut(
    values: torch.Tensor, rule: DrawRule, ranked: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    edges = FilterEdges(values, rule, ranked)
    return edges.edge(float(rule.top_p or 1)), edges.survivors()


def _kept(values: torch.Tensor, edge: torch.Tensor) -> torch.Tensor:
    return values.masked_fill(values < edge, -math.inf)


def _with_slack(rule: DrawRule) -> tuple[float, float]:
    top_p, slack = float(rule.top_p or 1), EDGE_SLACK_TOP_P if rule.top_p else 0
    return top_p - slack, top_p + slack


def _outer_edges(values: torch.Tensor, rule: DrawRule) -> torch.Tensor:
    """[n, 2] The highest and the lowest edge that noise in top_p's sum could give."""
    return torch.cat(list(map(FilterEdges(values, rule).edge, _with_slack(rule))), 1)


def _place_in_tail(
    values: torch.Tensor,
    temperature: float,
    outer_edges: torch.Tensor,
    token_ids: torch.Tensor,
    listed_ids: torch.Tensor,
) -> torch.Tensor:
    """The widest [low, high] that each token can span in the tail's CDF."""
    surely_kept = outer_edges[:, :1] + EDGE_SLACK_NATS
    maybe_kept = outer_edges[:, 1:] - EDGE_SLACK_NATS
    unlisted = values.scatter_(1, listed_ids, -math.inf)
    weights = (unlisted / temperature).softmax(1)
    own = weights.gather(1, token_ids)
    weights.scatter_(1, token_ids, 0)
    ids = torch.arange(weights.shape[1], dtype=weights.dtype, device=weights.device)
    is_after = is_at_least(ids.expand_as(weights), token_ids.to(ids.dtype))

    def before_and_after(edge: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        kept = is_at_least(unlisted, edge).mul_(weights)
        after = kept * is_after
        return kept.sub_(after).sum(1, keepdim=True), after.sum(1, keepdim=True)

    least_before, least_after = before_and_after(surely_kept)
    most_before, most_after = before_and_after(maybe_kept)
    low = least_before / (least_before + own + most_after)
    high = (most_before + own) / (most_before + own + least_after)
    possible = (unlisted.gather(1, token_ids) >= maybe_kept) & (own > 0)
    return torch.cat((low, high), dim=1).masked_fill_(~possible, math.nan)
