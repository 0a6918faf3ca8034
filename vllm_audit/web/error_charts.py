# SPDX-License-Identifier: Apache-2.0
"""Lays out a provider's error on each model: beside its peers', and over time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vllm_audit.standing.error_history import Point
from vllm_audit.standing.summary import Summary
from vllm_verify.evidence.error_meter import Estimate
from vllm_verify.evidence.model_record import ModelRecord

_MOST_PEERS = 8


class ErrorChart(NamedTuple):
    model: str
    record: ModelRecord
    history: list[Point]
    bars: list[tuple[str, Estimate]]
    """Its own and its peers', the smallest first."""
    peers_left_out: int
    top: float

    def share(self, nats: float) -> float:
        """In percent of the scale, which both charts have."""
        return round(100 * nats / self.top, 1)

    def line(self, field: str) -> list[str]:
        history = self.history
        start, span = history[0].time, history[-1].time - history[0].time or 1
        return [
            f"{100 * (point.time - start) / span:.1f},"
            f"{100 - self.share(getattr(point, field)):.1f}"
            for point in history
        ]


def charts_of(summary: Summary) -> Iterator[ErrorChart]:
    for model, record in sorted(summary.standing.ledger.models.items()):
        if (error := record.error) is None:
            continue
        history = summary.standing.errors[model].history
        peers = sorted((e, name) for name, e in summary.peers_errors(model).items())
        # Evenly through their range, so that both ends show.
        places = np.linspace(0, len(peers) - 1, min(len(peers), _MOST_PEERS))
        shown = [(error, summary.name), *(peers[round(at)] for at in places)]
        highs = [estimate.high for estimate, _ in shown] + [p.high for p in history]
        bars = [(name, estimate) for estimate, name in sorted(shown)]
        yield ErrorChart(
            model, record, history, bars, len(peers) - len(places), 1.1 * max(highs)
        )
