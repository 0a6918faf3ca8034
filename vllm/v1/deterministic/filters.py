# SPDX-License-Identifier: Apache-2.0
"""Where a rule's filters cut a row of logprobs, in stock vLLM's order."""

import math

import torch
import torch.nn.functional as F

from vllm.v1.deterministic.ranking import top
from vllm.v1.sample.deterministic_utils import DrawRule

# exp is several times slower where it underflows, and e^-80 changes no sum.
_LEAST_EXPONENT = -80

# top_p's edge is found in a histogram of tempered nats below the best token, and then
# among the best of its bin. A bin with more has an error of at most its own width.
_BINS_A_NAT = 256
_NUM_BINS = 32 * _BINS_A_NAT
_RANKED_IN_BIN = 64

Rows = torch.Tensor | slice


def relative_weights_(
    logprobs: torch.Tensor, best: torch.Tensor, temperature: float
) -> torch.Tensor:
    """Turn logprobs, in place, into tempered weights that are 1 at `best`."""
    return _exp_(logprobs.sub_(best), temperature)


def set_logprob_(logprobs: torch.Tensor, temperature: float) -> torch.Tensor:
    """[n, 1] T * log(sum(exp(logprob / T))). It overwrites `logprobs`."""
    best = logprobs.amax(1, keepdim=True)
    weights = relative_weights_(logprobs, best.nan_to_num(neginf=0), temperature)
    return best + temperature * weights.sum(1, keepdim=True).log()


def as_drawn(logits: torch.Tensor, rule: DrawRule) -> torch.Tensor:
    """Filtered and scaled, as `processed_*` logprobs report them."""
    if rule.greedy:
        return logits
    edge = FilterEdges(logits, rule).edge(float(rule.top_p or 1))
    return logits.masked_fill(logits < edge, -math.inf).div_(float(rule.temperature))


def _exp_(nats: torch.Tensor, temperature: float) -> torch.Tensor:
    if temperature != 1:
        nats.div_(temperature)
    return nats.clamp_(min=_LEAST_EXPONENT).exp_()


class FilterEdges:
    """Weighs [n, vocab] logprobs once, and answers for any top_p. All results are
    [n, 1] logprobs, and a token is kept if it is at or above its row's edge.

    `ranked` is the best of each row, in order, if the caller has them already.
    """

    def __init__(
        self, logprobs: torch.Tensor, rule: DrawRule, ranked: torch.Tensor | None = None
    ) -> None:
        self._temperature = temperature = float(rule.temperature)
        top_k = rule.top_k if (rule.top_k or math.inf) < logprobs.shape[1] else None
        if ranked is None or ranked.shape[1] < (top_k or 1):
            ranked = top(logprobs, top_k or 1)[0]
        self._best = best = ranked[:, :1]
        self._is_ranked = top_k is not None
        if top_k is None:
            self._values, self._floor = logprobs, torch.full_like(best, -math.inf)
        else:
            self._values, self._floor = ranked[:, :top_k], ranked[:, top_k - 1, None]

        self._weights: torch.Tensor | None = None
        self._histogram: tuple[torch.Tensor, torch.Tensor] | None = None
        if rule == DrawRule("1.0"):
            self.survivors = best * 0  # They sum to 1 already.
            return
        weights = self._weights = _exp_(self._values - best, temperature)
        if rule.min_p is not None:
            min_p_edge = best + temperature * math.log(float(rule.min_p))
            self._floor = self._floor.maximum(min_p_edge)
            weights.masked_fill_(self._values < self._floor, 0)
        self._total = weights.sum(1, keepdim=True)
        self.survivors = best + temperature * self._total.log()
        if rule.top_p is None:
            self._weights = None  # Frees a tensor of the vocabulary's width.

    def edge(self, top_p: float, rows: Rows = slice(None)) -> torch.Tensor:
        """For a rule without a top_p, only 1 may be asked for."""
        if top_p >= 1:
            return self._floor[rows]
        assert self._weights is not None
        if self._is_ranked:
            ranked, weights = self._values[rows], self._weights[rows]
            wanted = top_p * self._total[rows]
        else:
            ranked, wanted = self._bin_at(top_p, rows)
            weights = _exp_(ranked - self._best[rows], self._temperature)
        last = torch.searchsorted(weights.cumsum(1), wanted.contiguous())
        # Rounding can carry a search past the last token, and NaN past the end.
        last = last.minimum((ranked > -math.inf).sum(1, keepdim=True) - 1).clamp_(min=0)
        return ranked.gather(1, last).maximum(self._floor[rows])

    def share_above(self, values: torch.Tensor) -> torch.Tensor:
        """The share of the survivors that is likelier than each of [n, k] logprobs.
        Only for a rule with a top_p."""
        assert self._weights is not None
        if self._is_ranked:
            counts = torch.searchsorted(-self._values, -values)
            return (
                F.pad(self._weights.cumsum(1), (1, 0)).gather(1, counts) / self._total
            )
        cumulative = self._binned()[1]
        above = cumulative.gather(1, self._bins_of(values).long() - 1)
        return (above / cumulative[:, -1:]).float()

    def _bins_of(self, values: torch.Tensor) -> torch.Tensor:
        depth = (self._best - values).mul_(_BINS_A_NAT / self._temperature)
        return depth.clamp_(max=_NUM_BINS - 1).int().clamp_(0, _NUM_BINS - 1).add_(1)

    def _bin_at(self, top_p: float, rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        """The best of the bin where top_p is reached, and the weight still wanted."""
        bins, cumulative = (part[rows] for part in self._binned())
        wanted = top_p * cumulative[:, -1:]
        found = torch.searchsorted(cumulative, wanted).clamp_(1, _NUM_BINS)
        members = self._values[rows].where(bins == found.to(bins.dtype), -math.inf)
        wanted = wanted - cumulative.gather(1, found - 1)
        return top(members, _RANKED_IN_BIN)[0], wanted.float()

    def _binned(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's bin, from 1 on, and the weight in all bins up to each."""
        if self._histogram is None:
            assert self._weights is not None
            bins = self._bins_of(self._values)
            masses = self._weights.new_zeros(len(bins), _NUM_BINS + 1)
            masses.scatter_add_(1, bins, self._weights)
            self._histogram = bins, masses.cumsum(1, dtype=torch.float64)
        return self._histogram
