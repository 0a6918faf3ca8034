# SPDX-License-Identifier: Apache-2.0
"""Where a rule's filters cut a row of logprobs, in stock vLLM's order."""

import math

import numpy as np
import torch

from vllm.v1.sample.deterministic_utils import DrawRule

# exp is several times slower where it underflows, and e^-80 changes no sum.
_LEAST_EXPONENT = -80


def relative_weights_(
    logprobs: torch.Tensor, best: torch.Tensor, temperature: float
) -> torch.Tensor:
    """Turn logprobs, in place, into tempered weights that are 1 at `best`."""
    return logprobs.sub_(best).div_(temperature).clamp_(min=_LEAST_EXPONENT).exp_()


class FilterEdges:
    """Ranks [n, vocab] logprobs once, and answers for any top_p. All results are
    [n, 1] logprobs, and a token is kept if it is at or above its row's edge."""

    def __init__(self, logprobs: torch.Tensor, rule: DrawRule) -> None:
        temperature = float(rule.temperature)
        self._ranked = ranked = _rank(logprobs, rule.top_k)
        best = ranked[:, :1]
        weights = relative_weights_(ranked.clone(), best, temperature)
        self._floor = torch.full_like(best, -math.inf)
        if ranked.shape[1] < logprobs.shape[1]:
            self._floor = ranked[:, -1:]
        if rule.min_p is not None:
            min_p_edge = best + temperature * math.log(float(rule.min_p))
            self._floor = self._floor.maximum(min_p_edge)
            weights.masked_fill_(ranked < self._floor, 0)
        self._cumulative = weights.cumsum_(1)
        self.survivors = best + temperature * self._cumulative[:, -1:].log()

    def edge(self, top_p: float) -> torch.Tensor:
        if top_p >= 1:
            return self._floor
        last = torch.searchsorted(self._cumulative, top_p * self._cumulative[:, -1:])
        last.clamp_(max=self._ranked.shape[1] - 1)  # A NaN row lands past the end.
        return self._ranked.gather(1, last).maximum(self._floor)


def _rank(logprobs: torch.Tensor, top_k: int | None) -> torch.Tensor:
    if top_k is not None and top_k < logprobs.shape[1]:
        return logprobs.topk(top_k).values
    if logprobs.is_cpu:  # NumPy's sort is vectorised; torch's is not.
        return torch.from_numpy(np.sort(logprobs.numpy())).flip(1)
    return logprobs.sort(descending=True).values
