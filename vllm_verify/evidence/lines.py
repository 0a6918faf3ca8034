# SPDX-License-Identifier: Apache-2.0
"""How large an error is honest for a model, and how to say what a larger one means."""

import math
from typing import Literal

import numpy as np

from vllm_verify.evidence.error_meter import likeliest, log_gains_above
from vllm_verify.evidence.error_sizes import SIZES
from vllm_verify.policies.built_in import BUILT_IN
from vllm_verify.result import DistanceReport, Lines, ValidationResponse
from vllm_verify.verdicts import Reason, Verdict

Precision = Literal[16, 8]
# By the bits that were bought: the error that is honest, however quiet the reference.
FLOORS = {16: 0.25, 8: 0.55}
# A measured noise is itself an estimate, and varies with the text.
MARGIN = 1.3
# `ok` rules out this much more error in quadrature, and at least this factor more.
_FAR_NATS, _FAR_FACTOR = 0.375, 1.25
_ODDS_FOR_ONE_ANSWER = 100
# Up to each error, what has been seen to cause one.
_CAUSES = {
    0.25: "16-bit and 8-bit weights do this",
    0.45: "FP8, or other hardware, can do this",
    0.75: "5-bit weights or a 4-bit KV cache do this",
    1.25: "4-bit weights do this",
    math.inf: "4 bits or fewer, another model, another prompt or a hotter draw do this",
}


def draw_lines(
    report: DistanceReport, precision: int = 16, trusted_nats: float | None = None
) -> Lines:
    """Where no honest noise has been measured, only the floor clears an executor, and
    only more than the policy grants accuses it."""
    assert report.fit
    granted, reference = report.fit.granted_nats, report.fit.reference_nats
    measured = [MARGIN * nats for nats in (reference, trusted_nats) if nats is not None]
    if report.policy not in BUILT_IN:  # It was fitted to honest answers, with a margin.
        measured.append(granted)
    honest = max([FLOORS[precision], *measured])
    return Lines(
        ok_below=round(max(math.hypot(honest, _FAR_NATS), _FAR_FACTOR * honest), 3),
        suspect_above=round(honest if measured else max(honest, granted), 3),
    )


def hold_to_lines(
    result: ValidationResponse, precision: int = 16, trusted_nats: float | None = None
) -> None:
    """Notes the lines in a result. If it is measurably past them, it is not honest.
    That replaces what a validator made of its own lines, knowing less of the sale."""
    choices = result.choices or [result]
    for each in *choices, result:
        has_other_reason = any(choice.reason for choice in each.choices or ())
        if each.is_past_line and each.distance and not has_other_reason:
            each.verdict = each.distance.verdict = Verdict.HONEST
            each.reason = each.fault = each.detail = each.is_past_line = None
    for choice in choices:
        if not ((report := choice.distance) and (fit := report.fit)):
            continue
        fit.lines = draw_lines(report, precision, trusted_nats)
        line = np.searchsorted(SIZES[:-1], fit.lines.suspect_above)
        sizes = [
            likeliest(found.of_sizes)
            for found in fit.errors.values()
            if found.accuses
            and log_gains_above(found)[line] >= math.log(_ODDS_FOR_ONE_ANSWER)
        ]
        for each in (choice, result) if sizes else ():
            if each.reason in (None, Reason.NOT_SAMPLED):
                words = in_words(max(sizes), fit.reference_nats)
                each.conclude(Reason.DISTANCE_SUSPECT, f"Its error is about {words}.")
                each.is_past_line = True
        if sizes and report.verdict is Verdict.HONEST:
            report.verdict = Verdict.INCONCLUSIVE


def in_words(nats: float, reference_nats: float | None) -> str:
    """Such as `0.96 nats, 12 times the reference's own; 4-bit weights do this`."""
    size = f"{nats:.2f} nats"
    if reference_nats is not None and nats <= MARGIN * reference_nats:
        return f"{size}, no more than the reference's own"
    if reference_nats is not None and reference_nats > 2 * SIZES[0]:
        size += f", {nats / reference_nats:.2g} times the reference's own"
    elif reference_nats is not None:
        size += ", where the reference has next to none"
    return f"{size}; {next(cause for most, cause in _CAUSES.items() if nats <= most)}"
