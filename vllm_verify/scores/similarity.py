# SPDX-License-Identifier: Apache-2.0
"""Gonka's own score of an answer. It is for comparison, and decides no verdict."""

from collections.abc import Mapping, Sequence
from statistics import fmean

TopLogprobs = Mapping[int, float]


def gonka_similarity(
    executor: Sequence[TopLogprobs], validator: Sequence[TopLogprobs]
) -> float:
    """From each side's own top logprobs, by id, at the same positions."""
    pairs = zip(executor, validator, strict=True)
    return 1 - fmean(_distance(theirs, ours) for theirs, ours in pairs)


def _distance(theirs: TopLogprobs, ours: TopLogprobs) -> float:
    lowest, *higher = sorted(theirs.values())
    unlisted = 2 * lowest - (higher[0] if higher else lowest - 100)
    pairs = ((value, theirs.get(token, unlisted)) for token, value in ours.items())
    return fmean(abs(v - e) / (1e-6 + abs(v) + abs(e)) / 2 for v, e in pairs)
