# SPDX-License-Identifier: Apache-2.0
"""Lays out a provider's evidence over time, in percent of the chart's size."""

from typing import Any, NamedTuple


class Chart(NamedTuple):
    points: list[tuple[float, float]]
    bound: float
    zero: float

    @classmethod
    def of(cls, rows: list[Any], threshold: float) -> "Chart":
        top, bottom = 1.5 * threshold, -2

        def height(log10_evidence: float) -> float:
            clipped = min(max(log10_evidence, bottom), top)
            return round(100 * (top - clipped) / (top - bottom), 1)

        points = [
            (100 * row.number / rows[-1].number, height(row.log10_total))
            for row in rows
        ]
        return cls([(0, height(0)), *points], height(threshold), height(0))
