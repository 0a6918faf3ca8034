# SPDX-License-Identifier: Apache-2.0
"""Lays out a provider's error on each model: beside its peers', and over time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vllm_audit.standing.error_history import ErrorHistory
from vllm_audit.standing.summary import Summary
from vllm_verify.evidence.error_size import Estimate

_MOST_PEERS = 8


class ErrorChart(NamedTuple):
    model: str
    errors: ErrorHistory
    bars: list[tuple[str, Estimate]]
    """Its own and its peers', the smallest first."""
    peers_left_out: int
    top: float

    def share(self, nats: float) -> float:
        """In percent of the scale, which both charts have."""
        return round(100 * nats / self.top, 1)

    def line(self, field: str) -> list[str]:
        history = self.errors.history
        start, span = history[0].time, history[-1].time - history[0].time or 1
        return [
            f"{100 * (point.time - start) / span:.1f},"
            f"{100 - self.share(getattr(point, field)):.1f}"
            for point in history
        ]


def charts_of(summary: Summary, everyone: list[Summary]) -> Iterator[ErrorChart]:
    for model, own in sorted(summary.standing.errors.items()):
        if own.current is None:
            continue
        peers = sorted(
            (errors.current, other.name)
            for other in everyone
            for errors in other.standing.errors.values()
            if errors.current and errors.model == own.model and other is not summary
        )
        # Evenly through their range, so that both ends show.
        places = np.linspace(0, len(peers) - 1, min(len(peers), _MOST_PEERS))
        shown = [(own.current, summary.name), *(peers[round(at)] for at in places)]
        highs = [estimate.high for estimate, _ in shown] + [p.high for p in own.history]
        bars = [(name, estimate) for estimate, name in sorted(shown)]
        yield ErrorChart(model, own, bars, len(peers) - len(places), 1.1 * max(highs))
