# SPDX-License-Identifier: Apache-2.0
"""The cheat benchmark's tables and plot."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.tables import print_table
from tests.support.cheats.executors import LENGTH
from tests.support.cheats.trial import Trial
from vllm.entrypoints.openai.validation_sampling import (
    STAGE2_MAE_FRAUD_THRESHOLD,
    Verdict,
)
from vllm.v1.sample.deterministic_utils import (
    WEIGHT_SCALE,
    Sha256CounterRNG,
    position_seed,
    uint64_below,
)
from vllm.v1.sample.exact_draw import logprobs_to_weights
from vllm.v1.sample.measurements import Measurements
from vllm.validation.distance.evidence import judge
from vllm.validation.distance.policy import DEFAULT_POLICY, fit_policy
from vllm.validation.result import PositionScores

Groups = Mapping[str, Sequence[PositionScores]]

_PLOTTED = (
    "smaller model",
    "smaller model, one edited",
    "smaller model, best forgery",
    "another inference",
    "int4",
    "int4, best forgery",
    "int8",
)


def _is_fraud(scores: PositionScores) -> bool:
    return judge(scores, DEFAULT_POLICY).verdict is Verdict.FRAUD


def _mae_says_fraud(scores: PositionScores) -> bool:
    return bool(np.mean(scores.mae) > STAGE2_MAE_FRAUD_THRESHOLD)


def _first(scores: PositionScores, length: int) -> PositionScores:
    return PositionScores.model_validate({k: v[:length] for k, v in scores})


def print_verdicts(groups: Groups) -> None:
    def row(name: str, answers: Sequence[PositionScores]) -> list[object]:
        verdicts = Counter(judge(a, DEFAULT_POLICY).verdict for a in answers)
        means = (
            np.concatenate([getattr(a, score) for a in answers]).mean()
            for score in ("mae", "total_variation", "draw_gap", "support_error")
        )
        return [
            name,
            len(answers),
            *(f"{mean:.2g}" if mean > 1e-4 else "<0.0001" for mean in means),
            sum(map(_mae_says_fraud, answers)),
            *(
                verdicts[v]
                for v in (Verdict.FRAUD, Verdict.INCONCLUSIVE, Verdict.HONEST)
            ),
        ]

    print_table(
        ("executor", "answers", "MAE", "total variation", "draw gap", "support error")
        + ("MAE > 0.25", "fraud", "inconclusive", "honest"),
        (row(name, answers) for name, answers in groups.items()),
    )


def print_detection_by_length(groups: Groups) -> None:
    lengths = (8, 16, 32, 64, LENGTH)
    print_table(
        ("called fraud after", *(f"{n} tokens" for n in lengths)),
        (
            [name]
            + [
                f"{np.mean([_is_fraud(_first(a, n)) for a in answers]):.0%}"
                for n in lengths
            ]
            for name, answers in groups.items()
        ),
    )


def _own_set_gaps(trial: Trial) -> Iterator[float]:
    """The draw gap if the validator drew from its own kept set instead."""
    rule, measured = trial.job.rule, Measurements.unpack(trial.packed)
    for index, position in enumerate(trial.positions):
        head = zip(measured.head_ids[index], measured.head[index], strict=True)
        listing = {str(token): f"{value:.6f}" for token, value in head}
        weights = logprobs_to_weights(
            dict(list(listing.items())[: rule.top_k]), rule.temperature, rule.top_p
        )
        low = sum(weight for key, weight in weights.items() if key < position.token)
        high = low + weights.get(position.token, 0)
        rng = Sha256CounterRNG.from_seed_string(
            position_seed(trial.job.base_seed, index)
        )
        number = uint64_below(rng, WEIGHT_SCALE)
        yield max(low - number, number + 1 - high, 0) / WEIGHT_SCALE


def print_both_gaps(groups: Mapping[str, Sequence[Trial]]) -> None:
    rows = []
    for name in "int8", "smaller model, one edited", "smaller model, blockers dropped":
        trials = [trial for trial in groups[name] if trial.job.rule.top_k]
        scores = [trial.scores() for trial in trials]
        own = np.mean([gap for trial in trials for gap in _own_set_gaps(trial)])
        theirs = np.mean([s.draw_gap for s in scores])
        error = np.mean([s.support_error for s in scores])
        rows.append((name, *(f"{value:.2g}" for value in (own, theirs, error))))
    print_table(
        (
            "top_k 20",
            "gap on the validator's set",
            "on the executor's",
            "support error",
        ),
        rows,
    )


def print_int8_pooling(honest: Groups, int8: Sequence[PositionScores]) -> None:
    rows = []
    for kind, margin in ("float32", 1.5), ("", 1.5), ("", 1.0):
        answers = [a for name in honest if name.startswith(kind) for a in honest[name]]
        policy = fit_policy(answers[::2], margin=margin)
        alarms = Counter(judge(a, policy).verdict for a in answers[1::2])
        frauds, doubts = alarms[Verdict.FRAUD], alarms[Verdict.INCONCLUSIVE]
        pooled = accumulate(judge(a, policy).log10_evidence for a in int8)
        threshold = -math.log10(policy.false_fraud_bound)
        needed = next((n for n, total in enumerate(pooled, 1) if total >= threshold), 0)
        rows.append(
            (
                kind or "float32 and bfloat16",
                margin,
                f"{frauds} and {doubts} of {alarms.total()}",
                needed * LENGTH or f"not in {len(int8) * LENGTH}",
            )
        )
    print_table(
        ("calibrated on", "margin", "held out: fraud and inconclusive", "int8 tokens"),
        rows,
    )


def plot(groups: Groups, path: Path) -> None:
    lengths = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, LENGTH)
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    rules = ("Our verdict", _is_fraud), ("MAE > 0.25", _mae_says_fraud)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (title, rule) in zip(panels, rules, strict=True):
        for name in _PLOTTED:
            rates = [
                np.mean([rule(_first(a, n)) for a in groups[name]]) for n in lengths
            ]
            axes.plot(lengths, 100 * np.array(rates), marker=".", label=name)
        axes.set(title=title, xlabel="tokens")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("answers called fraud (%)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=100)
