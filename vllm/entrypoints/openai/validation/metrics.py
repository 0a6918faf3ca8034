# SPDX-License-Identifier: Apache-2.0
"""Prometheus metrics of validation. Every label is from a fixed set."""

from functools import cache, partial

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram

from vllm_verify.result import ValidationResponse

_SCORES = ("mae", "total_variation", "draw_gap", "support_error")
_SCORE_BUCKETS = (1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.25, 0.5, 1, 3)
_SECONDS_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)


class ValidationMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        counter = partial(Counter, registry=registry)
        histogram = partial(Histogram, registry=registry)
        self._verdicts = counter(
            "vllm:validation_verdicts",
            "Verdicts of each stage that ran, and overall.",
            ["stage", "verdict", "reason", "fault"],
        )
        self._scores = histogram(
            "vllm:validation_score",
            "Stage 2 scores, as the mean over an answer.",
            ["score"],
            buckets=_SCORE_BUCKETS,
        )
        self._evidence = histogram(
            "vllm:validation_log10_evidence",
            "Stage 2 evidence against the executor, per answer.",
            buckets=(-1, 0, 1, 2, 3, 4, 6, 9, 12, 24),
        )
        self.stage_seconds = histogram(
            "vllm:validation_stage_seconds",
            "Time spent in each stage.",
            ["stage"],
            buckets=_SECONDS_BUCKETS,
        )
        self.positions = counter(
            "vllm:validation_positions", "Positions whose tokens could be read."
        )
        self.tail_draws = counter(
            "vllm:validation_tail_draws", "Positions that were drawn in the tail."
        )
        self.dropped = counter(
            "vllm:validation_dropped",
            "Validations that ended with no verdict.",
            ["cause"],
        )

    def record(self, result: ValidationResponse) -> None:
        if result.choices:
            for choice in result.choices:
                self.record(choice)
            return
        stages = {
            "overall": result,
            "replay": result.replay,
            "distance": result.distance,
        }
        for stage, report in stages.items():
            if report is not None:
                decisive = report.verdict == result.verdict and result.reason
                cause = (result.reason, result.fault) if decisive else ("none", "none")
                self._verdicts.labels(stage, report.verdict, *cause).inc()
        if result.distance is not None:
            for score in _SCORES:
                if (value := getattr(result.distance, score)) is not None:
                    self._scores.labels(score).observe(value)
            self._evidence.observe(result.distance.log10_evidence)


@cache
def validation_metrics() -> ValidationMetrics:
    # At each elastic scale-up, vLLM unregisters the collectors that are named
    # `vllm:...`. A registry is a collector with no name.
    own = CollectorRegistry(auto_describe=True)
    metrics = ValidationMetrics(own)
    REGISTRY.register(own)
    return metrics
