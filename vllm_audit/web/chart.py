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

        totals = [row.log10_total for row in rows]
        if not rows or rows[0].number == 1 or len(rows) == 1:
            totals.insert(0, 0)
        step = 100 / max(len(totals) - 1, 1)  # The rows are evenly spaced.
        points = [(step * i, height(total)) for i, total in enumerate(totals)]
        return cls(points, height(threshold), height(0))
