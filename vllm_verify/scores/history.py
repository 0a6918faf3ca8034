# SPDX-License-Identifier: Apache-2.0
"""Which tokens have come before each position of an answer."""

from collections.abc import Sequence

import numpy as np


class History:
    """Each method takes [n, any] ids, whose row i is about the answer's token i."""

    def __init__(self, prompt: Sequence[int] | None, tokens: np.ndarray) -> None:
        """A prompt that is not known may hold any token."""
        self._prompt = None if prompt is None else np.unique(prompt)
        self._tokens = tokens
        self._places = np.sort(tokens * len(tokens) + np.arange(len(tokens)))

    def counts(self, ids: np.ndarray) -> np.ndarray:
        """In the answer alone."""
        # A search is slow, and most ids are nowhere in the answer.
        rows, columns = np.isin(ids, self._tokens).nonzero()
        first = ids[rows, columns].astype(np.int64) * len(self._places)
        start, end = self._places.searchsorted((first, first + rows))
        counts = np.zeros(ids.shape, dtype=np.intp)
        counts[rows, columns] = end - start
        return counts

    def has_seen(self, ids: np.ndarray) -> np.ndarray:
        if self._prompt is None:
            return np.ones(ids.shape, dtype=bool)
        return np.isin(ids, self._prompt) | (self.counts(ids) > 0)
