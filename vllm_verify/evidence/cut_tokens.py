# SPDX-License-Identifier: Apache-2.0
"""Tokens that `top_p` has cut from a replay's processed list.

Such a list does not say how unlikely they are. But the larger an executor's error, the
more often it carries one across the edge, so their number shows it.
"""

from typing import NamedTuple

import numpy as np

from vllm_verify.evidence import error_sizes
from vllm_verify.policies.noise import Noise
from vllm_verify.scores.lists import Lists
from vllm_verify.scores.measurements import Filters

# The share that crosses, over the share that is cut, as a polynomial of the error over
# the temperature. It was fitted to Gaussian errors in logits that follow a power law.
_CROSSING = np.polynomial.Polynomial((0, 0.24, 0.15))
# The bet grants this many times what that predicts, and is on this share of the rest.
_MARGIN, _SHARE_BET_ON = 2, 0.3
_WHOLE = 1 - 1e-5


class CutTokens(NamedTuple):
    is_cut: np.ndarray
    num_kept: np.ndarray
    """[n] each. 0 where the list does not show all that `top_p` alone has kept."""
    filters: Filters

    @classmethod
    def of(
        cls, lists: Lists, tokens: np.ndarray, filters: Filters | None
    ) -> "CutTokens | None":
        if not (lists.is_filtered and filters) or filters.min_p or filters.top_p == 1:
            return None
        counts = np.count_nonzero(lists.ids >= 0, axis=1)
        is_whole = np.exp(lists.logprobs / filters.temperature).sum(1) > _WHOLE
        is_whole &= counts < (filters.top_k or np.inf)
        return cls((lists.ids != tokens[:, None]).all(1), counts * is_whole, filters)

    def log_gains(self, noise: Noise) -> np.ndarray:
        """[n] Of the bet that they are far commoner than the noise allows."""
        honest = self._chance(np.array(noise.rms), _MARGIN)
        gains = 1 - _SHARE_BET_ON + _SHARE_BET_ON * self.is_cut / honest
        return np.log(gains) * (self.num_kept > 0)

    def of_sizes(self) -> np.ndarray:
        """Where one token is certain, far less may have been cut, so those are out."""
        return error_sizes.of_events(self.is_cut[self.num_kept > 1], self._chance)

    def _chance(self, nats: np.ndarray, margin: float = 1) -> np.ndarray:
        crossing = _CROSSING(nats / self.filters.temperature)
        return -np.expm1(-margin * (1 - self.filters.top_p) * crossing)
