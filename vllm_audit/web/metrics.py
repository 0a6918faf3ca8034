# SPDX-License-Identifier: Apache-2.0
"""Prometheus metrics, read from the database, so that every gateway gives the same."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from vllm_audit.standing.provider import StateName
from vllm_audit.standing.summary import Summary
from vllm_audit.store.standings import Overview

_COUNTER, _GAUGE = CounterMetricFamily, GaugeMetricFamily
# The kind, the name, the help, a second label, and the field of the API.
_OF_PROVIDERS = (
    (_GAUGE, "state", "1 for the provider's state.", "state", "states"),
    (_COUNTER, "verdicts", "Answers checked.", "verdict", "verdicts"),
    (_COUNTER, "reasons", "Why answers were not honest.", "reason", "reasons"),
    (_COUNTER, "skipped", "Answers not checked.", "cause", "skipped"),
    (_COUNTER, "answers", "Answers that passed through.", None, "answers"),
    (_COUNTER, "tokens_checked", "Tokens checked.", None, "tokens_checked"),
    (_GAUGE, "pending", "Answers that wait for a verdict.", None, "pending"),
    (_GAUGE, "waiting", "Those that a validator has failed.", "cause", "waiting"),
    (_GAUGE, "log10_evidence", "The evidence so far.", None, "log10_evidence"),
)
_OF_VALIDATORS = (
    (_GAUGE, "up", "0 if its last try gave no verdict.", None, "up"),
    (_GAUGE, "doubted", "1 if it agrees with no provider.", None, "doubted"),
    (_COUNTER, "verdicts", "Verdicts given.", None, "verdicts"),
    (_COUNTER, "troubles", "Tries that gave no verdict.", "cause", "troubles"),
    (_GAUGE, "last_verdict_seconds", "In Unix time.", None, "last_verdict_at"),
    (_GAUGE, "trouble_since_seconds", "In Unix time.", None, "trouble_since"),
)
_OF_REFERENCES = (
    (_COUNTER, "tokens", "Tokens sent to the reference.", None, "tokens"),
    (_GAUGE, "tokens_today", "Those of this day in UTC.", None, "tokens_today"),
    (_GAUGE, "daily_budget", "The most that a day may have.", None, "daily_budget"),
)


@dataclass
class Metrics(Collector):
    overview: Overview
    references: list[dict[str, Any]]

    def collect(self) -> Iterator[Metric]:
        providers = {own.name: _figures(own) for own in self.overview.providers}
        validators = {
            each.address: each.as_json() | {"up": not each.trouble}
            for each in self.overview.validators
        }
        yield from _families("", "provider", _OF_PROVIDERS, providers)
        yield from _families("validator_", "validator", _OF_VALIDATORS, validators)
        references = {each["name"]: each for each in self.references}
        yield from _families("reference_", "reference", _OF_REFERENCES, references)


def _figures(summary: Summary) -> dict[str, Any]:
    states = {state: state == summary.state for state in get_args(StateName)}
    return summary.counts() | {"states": states, "verdicts": summary.standing.verdicts}


def _families(
    prefix: str, first_label: str, rows: Iterable[Any], found: dict[str, dict[str, Any]]
) -> Iterator[Metric]:
    for kind, name, text, label, field in rows:
        labels = [first_label, label] if label else [first_label]
        family = kind(f"vllm_audit_{prefix}{name}", text, labels=labels)
        for own, values in found.items():
            if label:
                for key, value in values[field].items():
                    family.add_metric([own, key], value)
            elif values[field] is not None:
                family.add_metric([own], values[field])
        if family.samples:
            yield family
