# SPDX-License-Identifier: Apache-2.0
"""The tokens that two other tools need, each by its own package's test.

Neither stops by itself, so each gets the smallest fixed size that has the power.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np
from model_equality_testing.algorithm import run_two_sample_test
from model_equality_testing.distribution import CompletionSample
from model_equality_testing.pvalue import two_sample_permutation_pvalue
from model_equality_testing.utils import pad_to_length, tokenize_unicode

from benchmarks.probe.recordings import (
    CHEAT,
    SAMPLED_PROMPTS,
    SAMPLES,
    TOKENS,
    Recordings,
    text_of,
)
from benchmarks.scoreboard.peers import difr_metrics
from vllm_verify.evidence.error_meter import ODDS

POWERS = 0.5, 0.9
_VOCABULARY, _CHARACTERS = 49152, 200
_DIFR_TRIALS, _EQUALITY_TRIALS = 100_000, 40


def tokens_of_difr(recordings: Recordings, honest: str, score: str) -> list[int | None]:
    """It has no threshold, so it gets the best: the one that `honest` passes in all
    but one of ODDS runs."""
    rng = np.random.default_rng(0)
    fair, cheap = (_difr_scores(recordings, each, score) for each in (honest, CHEAT))

    def power(count: int) -> float:
        own, other = (
            rng.choice(s, (_DIFR_TRIALS, count)).sum(1) for s in (fair, cheap)
        )
        return float(np.mean(other > np.quantile(own, 1 - 1 / ODDS)))

    return _least(range(1, 41), power, TOKENS)


def _difr_scores(recordings: Recordings, engine: str, score: str) -> np.ndarray:
    """For each answer."""
    found = (difr_metrics(*own, _VOCABULARY) for own in recordings.scored(engine))
    of_token = {
        "match rate": lambda own: not own.exact_match,
        "margin": lambda own: own.margin if math.isfinite(own.margin) else 0,
    }[score]
    return np.array([sum(map(of_token, own)) for own in found])


def tokens_of_equality_test(recordings: Recordings) -> list[int | None]:
    """By its MMD with the Hamming kernel. The reference's samples are not counted."""
    rng = np.random.default_rng(0)
    real, cheap = (
        pad_to_length(
            tokenize_unicode([text_of(a)[:_CHARACTERS] for a in recordings.sampled(e)]),
            _CHARACTERS,
        ).reshape(SAMPLES, SAMPLED_PROMPTS, -1)
        for e in ("reference", CHEAT)
    )

    def sample(texts: np.ndarray, count: int) -> CompletionSample:
        chosen = rng.permuted(np.indices(texts.shape[:2])[0], axis=0)[:count]
        prompts = np.indices(chosen.shape)[1]
        own = texts[chosen, prompts].reshape(-1, _CHARACTERS)
        return CompletionSample(prompts.ravel(), own, SAMPLED_PROMPTS)

    def power(count: int) -> float:
        pairs = [
            (sample(real, count), sample(cheap, count)) for _ in range(_EQUALITY_TRIALS)
        ]
        test = {"stat_type": "mmd_hamming"}
        null = two_sample_permutation_pvalue(*pairs[0], b=ODDS, **test)
        found = (run_two_sample_test(*pair, get_pvalue=null, **test) for pair in pairs)
        return float(np.mean([pvalue < 1 / ODDS for pvalue, _ in found]))

    return _least((2, 3, 4, 6, 8, 12, 16), power, SAMPLED_PROMPTS * TOKENS)


def _least(
    counts: Iterable[int], power: Callable[[int], float], tokens: int
) -> list[int | None]:
    """For each of POWERS. None if no count has it."""
    found: dict[float, int] = {}
    for count in counts:
        own = power(count)
        found = {least: count * tokens for least in POWERS if own >= least} | found
        if len(found) == len(POWERS):
            break
    return list(map(found.get, POWERS))
