# SPDX-License-Identifier: Apache-2.0
"""Reduces processed logits to BareMeasurements, for an answer with no artifact."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from vllm.v1.deterministic.filters import FilterEdges, set_logprob_
from vllm.v1.deterministic.ranking import top
from vllm.v1.sample.deterministic_utils import DrawRule
from vllm.v1.sample.ops.stock_noise import stock_noise
from vllm_verify.scores.measurements import NUM_BEST, Filters, View

_NUM_CONTENDERS = 16
# Stands for -inf, so that a difference of two is a number.
_RULED_OUT = -1e4


class BareRows(NamedTuple):
    """What is known of each row of logits, on their device."""

    tokens: torch.Tensor
    """[n, 1]"""
    listed: torch.Tensor
    """[n, width] More ids to report the logprobs of."""
    noise_keys: torch.Tensor
    """[n]"""
    seen: torch.Tensor | None
    """bool [n, vocab] The ids that have come before, if a View frees them."""


def measure_bare(
    logits: torch.Tensor, raw: torch.Tensor, views: Sequence[View], rows: BareRows
) -> torch.Tensor:
    """`logits` are after penalties and masks, and `raw` before."""
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    best = top(logprobs, NUM_BEST)[0]
    columns = [
        logprobs.gather(1, rows.tokens),
        F.pad(best, (0, NUM_BEST - best.shape[1]), value=-math.inf),
    ]
    for view in views:
        own = logprobs
        if view.frees_seen:
            assert rows.seen is not None
            own = logprobs.masked_fill(rows.seen, -math.inf)
        columns += (_contest if view.has_winner else _rarity)(own, view, rows)

    listed = logprobs.gather(1, rows.listed)
    listed_raw = listed
    if raw is not logits:
        listed_raw = raw.log_softmax(1, dtype=torch.float32).gather(1, rows.listed)
    columns.append(torch.stack((listed, listed_raw), 2).flatten(1))
    return torch.cat(columns, 1)


class _Filters:
    def __init__(self, logprobs: torch.Tensor, rule: DrawRule) -> None:
        self._logprobs, self._rule = logprobs, rule
        self._edges = FilterEdges(logprobs, rule)
        self.edge = self._edges.edge(float(rule.top_p or 1))

    @classmethod
    def of(cls, logprobs: torch.Tensor, filters: Filters) -> "_Filters | None":
        rule = DrawRule.from_floats(**vars(filters))
        has_filter = not rule.greedy and (rule.top_k or rule.top_p or rule.min_p)
        return cls(logprobs, rule) if has_filter else None

    def slack(self, values: torch.Tensor) -> torch.Tensor:
        """The error that cuts a kept token, or minus the one that admits a cut one.

        A token changes sides by trading places with the nearest one across the edge,
        or when the edge itself moves.
        """
        rule, logprobs = self._rule, self._logprobs
        best_cut = logprobs.where(logprobs < self.edge, _RULED_OUT).amax(1, True)
        by_edge = values - self._edges.edge(1).clamp(min=_RULED_OUT)
        is_kept = values >= self.edge
        if rule.top_k:  # Its edge is a token, which stays until another passes it.
            by_min_p = logprobs.amax(1, True) + self._min_p_nats()
            by_edge = by_edge.where(~is_kept, values - by_min_p)
        if rule.top_p:
            odds = math.log(1 / (1 - float(rule.top_p)) - 1)
            above = self._edges.share_above(values).clamp_(0, 1).logit_()
            by_edge = by_edge.minimum(float(rule.temperature) * (odds - above))
        return torch.where(
            is_kept,
            by_edge.minimum(values - best_cut).clamp_(min=0),
            by_edge.maximum(values - self.edge).clamp_(max=0),
        )

    def _min_p_nats(self) -> float:
        min_p = float(self._rule.min_p or 0)
        return float(self._rule.temperature) * math.log(min_p) if min_p else -math.inf


def _contest(logprobs: torch.Tensor, view: View, rows: BareRows) -> list[torch.Tensor]:
    """Each token wins from the error that it needs, up to the next token's."""
    scores = logprobs
    if view.temperature:
        noise = stock_noise(rows.noise_keys, logprobs.shape[1])
        scores = noise.mul_(view.temperature).add_(logprobs)
    nearness = scores
    if filters := _Filters.of(logprobs, view.filters):
        depth = logprobs - filters.edge.clamp(min=_RULED_OUT)
        winning = scores.where(depth >= 0, _RULED_OUT).amax(1, keepdim=True)
        nearness = depth.minimum(scores - winning)

    # The reported token goes first, and is ruled out where it comes again.
    ids = torch.cat((rows.tokens, top(nearness, _NUM_CONTENDERS)[1]), 1)
    is_repeat = F.pad(ids[:, 1:] == rows.tokens, (1, 0))
    values, scores = (
        source.gather(1, ids).clamp_(min=_RULED_OUT).masked_fill_(is_repeat, _RULED_OUT)
        for source in (logprobs, scores)
    )
    slack = filters.slack(values) if filters else torch.full_like(values, math.inf)

    # [n, contender, rival] A rival gives way when it is overtaken, or is cut.
    blocking = (scores[:, None] - scores[:, :, None]).minimum(slack[:, None])
    blocking.diagonal(dim1=1, dim2=2).copy_(-slack)
    needed = blocking.amax(2)
    least, others = needed[:, :1], needed[:, 1:]
    following = others.where(others > least, math.inf).amin(1, keepdim=True)
    # Past the contenders the tokens lie close, and the range has no width.
    is_contender = is_repeat.any(1, keepdim=True)
    most = following.where(is_contender, least).where(least > 0, math.inf)
    return [least, most, torch.zeros_like(least)]


def _rarity(logprobs: torch.Tensor, view: View, rows: BareRows) -> list[torch.Tensor]:
    token, temperature = logprobs.gather(1, rows.tokens), view.temperature
    above, below = (
        set_logprob_(logprobs.where(side, -math.inf), temperature)
        for side in (logprobs > token, logprobs < token)
    )
    ties = (logprobs == token).sum(1, keepdim=True)
    at = token + temperature * ties.log()

    def joined(*sets: torch.Tensor) -> torch.Tensor:
        return set_logprob_(torch.cat(sets, 1), temperature)

    admission = torch.zeros_like(token)
    if filters := _Filters.of(logprobs, view.filters):
        admission = filters.slack(token.clamp(min=_RULED_OUT)).neg_().clamp_(min=0)
    return [above - joined(at, below), joined(above, at) - below, admission]
