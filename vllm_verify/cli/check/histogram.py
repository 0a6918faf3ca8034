# SPDX-License-Identifier: Apache-2.0
"""Score distributions in fixed bins, so that no answer has to be kept."""

import bisect
from collections import Counter
from collections.abc import Sequence

from vllm_verify.verdicts import Verdict

# Three bins a decade, because honest and fraudulent scores are decades apart.
SCORE_EDGES = (*(float(f"{m}e{e}") for e in range(-4, 0) for m in (1, 2, 5)), 1, 2)
EVIDENCE_EDGES = (-30, -10, -6, -3, -1, 0, 1, 3, 6, 10, 30, 100)


class Histogram:
    def __init__(self, title: str, edges: Sequence[float], label_every: int) -> None:
        self.title = title
        self.edges = edges
        self.label_every = label_every
        self.bins: list[Counter[Verdict]] = [Counter() for _ in range(len(edges) + 1)]

    def add(self, value: float, verdict: Verdict) -> None:
        self.bins[bisect.bisect(self.edges, value)][verdict] += 1

    @property
    def peak(self) -> int:
        return max(counts.total() for counts in self.bins)

    def range_of(self, index: int) -> str:
        if index == 0:
            return f"below {self.edges[0]:g}"
        if index == len(self.edges):
            return f"from {self.edges[-1]:g}"
        return f"{self.edges[index - 1]:g} to {self.edges[index]:g}"
