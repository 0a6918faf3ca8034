# SPDX-License-Identifier: Apache-2.0
"""Prometheus metrics, read from the database, so that every gateway gives the same."""

from collections.abc import Iterator
from typing import Any, get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from vllm_audit.standing import StateName
from vllm_audit.store.standings import Summary


class ProviderMetrics(Collector):
    def __init__(self, summaries: list[Summary]) -> None:
        self._summaries = summaries

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        counter, gauge = CounterMetricFamily, GaugeMetricFamily
        for kind, name, text, label, field in (
            (gauge, "state", "1 for the provider's state.", "state", "states"),
            (counter, "verdicts", "Answers checked.", "verdict", "verdicts"),
            (counter, "reasons", "Why answers were not honest.", "reason", "reasons"),
            (counter, "skipped", "Answers not checked.", "cause", "skipped"),
            (counter, "answers", "Answers that passed through.", None, "answers"),
            (counter, "tokens_checked", "Tokens checked.", None, "tokens_checked"),
            (gauge, "pending", "Answers that wait for a verdict.", None, "pending"),
            (gauge, "log10_evidence", "The pooled evidence.", None, "log10_evidence"),
        ):
            labels = ["provider", label] if label else ["provider"]
            family = kind(f"vllm_audit_{name}", text, labels=labels)
            for summary in self._summaries:
                standing = summary.standing
                states = {s: s == standing.state for s in get_args(StateName)}
                values: dict[str, Any] = summary.as_json() | {
                    "states": states,
                    "verdicts": standing.verdicts,
                }
                if label is None:
                    family.add_metric([summary.name], values[field])
                for key, value in values[field].items() if label else ():
                    family.add_metric([summary.name, key], value)
            yield family
