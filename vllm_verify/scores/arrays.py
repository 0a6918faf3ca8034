# SPDX-License-Identifier: Apache-2.0
"""An answer's scores, with one value for each position."""

from typing import NamedTuple

import numpy as np

from vllm_verify.result import PositionScores
from vllm_verify.scores.gaps import Values

# Below this, honest noise would swamp a comparison of two distributions.
LOWEST_COMPARED_TEMPERATURE = 0.6


class ScoreArrays(NamedTuple):
    """PositionScores as arrays, with NaN where a score does not apply."""

    mae: np.ndarray
    total_variation: np.ndarray
    draw_gap: np.ndarray
    support_error: np.ndarray
    tail_gap: np.ndarray
    overclaim: np.ndarray
    uncertainty: np.ndarray
    least_error: np.ndarray
    most_error: np.ndarray
    centring_error: np.ndarray
    least_tail_error: np.ndarray
    most_tail_error: np.ndarray
    logprob_error: np.ndarray

    @classmethod
    def blank(cls, length: int) -> "ScoreArrays":
        return cls(*[np.full(length, np.nan)] * len(cls._fields))

    def report(self, text: list[str]) -> PositionScores:
        columns = {
            name: np.where(np.isnan(values), None, values).tolist()  # type: ignore[call-overload]
            for name, values in self._asdict().items()
        }
        return PositionScores(text=text, **columns)


Scored = ScoreArrays | PositionScores


def uncertainty(head: np.ndarray, temperature: float) -> Values:
    """The chance that two draws differ. It depends only on the tokens before."""
    temperature = max(temperature, LOWEST_COMPARED_TEMPERATURE)
    weights = np.exp((head - head[..., :1]) / temperature)
    return 1 - np.square(weights).sum(-1) / np.square(weights.sum(-1))
