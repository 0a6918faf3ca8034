# SPDX-License-Identifier: Apache-2.0
"""Finds single tokens that the model all but rules out, as a broken kernel writes."""

import math

import numpy as np

from vllm_verify.display.text import counted
from vllm_verify.judging.serving_faults import may_ask_for_it
from vllm_verify.judging.trial import Trial
from vllm_verify.result import Finding
from vllm_verify.scores.temperatures import GRID

# A token is a stray if one so unlikely comes with at most this chance.
_CHANCE = 1e-3
# This leaves room for the widest honest noise, in a greedy answer too.
_LEAST_TEMPERATURE = 0.6
_LEAST_EVIDENCE = 3


def of_strays(trial: Trial) -> Finding | None:
    """Its evidence is a bet on one stray in the answer, which pays more for a rarer."""
    hypotheses, report = trial.hypotheses, trial.report
    if not (report and report.fit and report.fit.log_likelihoods):
        return None
    # A provider may draw hotter than it was asked to.
    drawn = GRID[int(np.argmax(report.fit.log_likelihoods))]
    temperature = max(hypotheses.temperature, min(drawn, 1), _LEAST_TEMPERATURE)
    lists, is_exempt, _ = hypotheses.asked
    # At worst, every token of the vocabulary is just that likely.
    chances = hypotheses.rendering.vocab_size * np.exp(lists.log_chances(temperature))
    is_stray = (chances < _CHANCE) & ~is_exempt
    is_stray[0] = False  # The prompt or a parser may be the cause there.
    is_stray[1:] &= ~is_stray[:-1].copy()  # A word counts once.
    count = len(is_stray)
    odds = 0.5 / np.sqrt(_CHANCE * chances[is_stray].clip(min=1e-12))
    log_evidence = np.log1p(odds / count).sum() - 1
    if log_evidence < math.log(_LEAST_EVIDENCE):
        return None
    places = np.flatnonzero(is_stray)
    first = f"the first at position {places[0]}"
    if report.positions:
        first = f"such as {report.positions.text[places[0]]!r} at position {places[0]}"
    return Finding(
        kind="stray_tokens",
        size=len(places),
        detail=f"It has {counted(len(places), 'token')} that the model all but rules "
        f"out, {first}.",
        is_providers=not may_ask_for_it(hypotheses.job),
        log10_evidence=round(float(log_evidence) / math.log(10), 2),
    )
