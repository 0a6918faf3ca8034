# SPDX-License-Identifier: Apache-2.0
"""Where a rule's filters cut a row of logprobs, in stock vLLM's order."""

import math
from functools import cached_property

import torch

from vllm.v1.deterministic.ranking import top
from vllm.v1.sample.deterministic_utils import DrawRule

# A power is several times slower where it underflows, and 2^-115 changes no sum.
_LEAST_EXPONENT = -115

# top_p's edge is found in a histogram of the weights, and then among the best of its
# bin. A bin with more has an error of at most its own width. Weights that share a bin
# share their float32's leading bits, which gives 256 bins for each halving.
_BIN_SHIFT = 15
_NUM_BINS = 46 * 256
_BITS_OF_ONE = 0x3F800000
_RANKED_IN_BIN = 64
# Stands in for infinity, which a zero cannot multiply.
_FAR = 1e38


def weights_(nats: torch.Tensor, temperature: float) -> torch.Tensor:
    """Turn nats below some best token, in place, into tempered weights."""
    # On a CPU, torch's exp can take several times as long as its exp2.
    bits = nats.mul_(math.log2(math.e) / temperature)
    return bits.clamp_(min=_LEAST_EXPONENT).exp2_()


def is_at_least(values: torch.Tensor, least: torch.Tensor) -> torch.Tensor:
    """As ones and zeros, since a mask of bools is several times slower on a CPU."""
    return torch.ge(values, least, out=torch.empty_like(values))


def set_logprob(logprobs: torch.Tensor, temperature: float) -> torch.Tensor:
    """[n, 1] T * log(sum(exp(logprob / T)))"""
    best = logprobs.amax(1, keepdim=True)
    weights = weights_(logprobs - best.nan_to_num(neginf=0), temperature)
    return best + temperature * weights.sum(1, keepdim=True).log()


def as_drawn(logits: torch.Tensor, rule: DrawRule) -> torch.Tensor:
    """Filtered and scaled, as `processed_*` logprobs report them."""
    if rule.greedy:
        return logits
    edge = FilterEdges(logits, rule).edge(float(rule.top_p or 1))
    return logits.masked_fill(logits < edge, -math.inf).div_(float(rule.temperature))


class FilterEdges:
    """Weighs [n, vocab] float32 logprobs once, and answers for any top_p. All results
    are [n, 1] logprobs, and a token is kept if it is at or above its row's edge. A row
    may have any offset, which its results then share.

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
        self._has_min_p = rule.min_p is not None
        if rule.min_p is not None:
            min_p_edge = best + temperature * math.log(float(rule.min_p))
            self._floor = self._floor.maximum(min_p_edge)

    def survivors(self) -> torch.Tensor:
        """The logprob of the set that min_p and top_k keep."""
        total = self._weights.sum(1, keepdim=True)
        return self._best + self._temperature * total.log()

    def edge(self, top_p: float) -> torch.Tensor:
        if top_p >= 1:
            return self._floor
        if self._is_ranked:
            ranked, weights = self._values, self._weights
            wanted = top_p * weights.sum(1, keepdim=True)
        else:
            ranked, wanted = self._bin_at(top_p)
            weights = weights_(ranked - self._best, self._temperature)
        last = torch.searchsorted(weights.cumsum(1), wanted.contiguous())
        # Rounding can carry a search past the last token, and NaN past the end.
        last = last.minimum((ranked > -math.inf).sum(1, keepdim=True) - 1).clamp_(min=0)
        return ranked.gather(1, last).maximum(self._floor)

    @cached_property
    def _weights(self) -> torch.Tensor:
        weights = weights_(self._values - self._best, self._temperature)
        if self._has_min_p:
            weights.mul_(is_at_least(self._values, self._floor))
        return weights

    def _bin_at(self, top_p: float) -> tuple[torch.Tensor, torch.Tensor]:
        """The best from the bin where top_p is reached, and the weight still wanted."""
        wanted = top_p * self._cumulative[:, -1:]
        found = torch.searchsorted(self._cumulative, wanted).clamp_(1, _NUM_BINS) - 1
        above_bin = (_BITS_OF_ONE + 1 - (found << _BIN_SHIFT)).int().view(torch.float32)
        is_taken = is_at_least(self._weights, above_bin)
        ranked, _ = top(is_taken.mul_(-_FAR).add_(self._values), _RANKED_IN_BIN)
        ranked.masked_fill_(ranked < -_FAR / 2, -math.inf)
        return ranked, (wanted - self._cumulative.gather(1, found)).float()

    @cached_property
    def _cumulative(self) -> torch.Tensor:
        """The weight in all the bins before each."""
        bins = _BITS_OF_ONE - self._weights.view(torch.int32)
        bins = bins.bitwise_right_shift_(_BIN_SHIFT).clamp_(0, _NUM_BINS - 1)
        masses = self._weights.new_zeros(len(bins), _NUM_BINS + 1)
        masses[:, 1:].scatter_add_(1, bins, self._weights)
        return masses.cumsum(1, dtype=torch.float64)
