# SPDX-License-Identifier: Apache-2.0
"""What the references have been sent, for Prometheus."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector


class ReferenceMetrics(Collector):
    def __init__(self, references: list[dict[str, Any]]) -> None:
        self._references = references

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        for kind, field, text in (
            (CounterMetricFamily, "tokens", "Tokens sent to the reference."),
            (GaugeMetricFamily, "tokens_today", "Those of this day in UTC."),
            (GaugeMetricFamily, "daily_budget", "The most that a day may have."),
        ):
            family = kind(f"vllm_audit_reference_{field}", text, labels=["reference"])
            for reference in self._references:
                if reference[field] is not None:
                    family.add_metric([reference["name"]], reference[field])
            if family.samples:
                yield family
