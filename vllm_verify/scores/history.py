# SPDX-License-Identifier: Apache-2.0
"""Which tokens have come before each position of an answer."""

from collections.abc import Sequence

import numpy as np


class History:
    """Each method takes [n, any] ids, whose row i is about the answer's token i."""

    def __init__(self, prompt: Sequence[int] | None, tokens: np.ndarray) -> None:
        """A prompt that is not known may hold any token."""
        self._prompt = None if prompt is None else np.unique(prompt)
        self._positions = np.arange(len(tokens))[:, None]
        self._places = np.sort(tokens * len(tokens) + self._positions[:, 0])

    def counts(self, ids: np.ndarray) -> np.ndarray:
        """In the answer alone."""
        first = ids.astype(np.int64) * len(self._places)
        return self._places.searchsorted(first + self._positions) - (
            self._places.searchsorted(first)
        )

    def has_seen(self, ids: np.ndarray) -> np.ndarray:
        if self._prompt is None:
            return np.ones(ids.shape, dtype=bool)
        return np.isin(ids, self._prompt) | (self.counts(ids) > 0)
