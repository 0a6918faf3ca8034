# SPDX-License-Identifier: Apache-2.0
"""The evidence against each account of a bare answer, for those who pool it.

One answer seldom tells a swapped model from another seed or temperature. Many do.
"""

import math
from functools import cache, partial

import numpy as np

from vllm_verify.evidence import ending
from vllm_verify.evidence.bare import BareScores
from vllm_verify.evidence.hypotheses import Hypothesis
from vllm_verify.judging.hypotheses import Hypotheses, Seeded
from vllm_verify.policies.built_in import DEFAULT, PRODUCTION
from vllm_verify.result import Fit
from vllm_verify.samplers import SAMPLERS
from vllm_verify.scores import temperatures
from vllm_verify.scores.filters import Edges
from vllm_verify.scores.gaps import log_sum

_SEEDED_TEMPERATURES = 0.3, 0.5, 0.6, 0.7, 0.8, 1.0
# A smaller model that is drawn cold looks about this cold.
_COLDER = 0.8
# A wide policy's own bets are on more than a swap, so that a swap would fit it too.
# Support is therefore earned under less noise.
_NARROWER = PRODUCTION.model_copy(
    update={"noise": PRODUCTION.noise.scaled(0.75), "bets": PRODUCTION.bets[:1]}
)
# Of honest answers that come as text, this share may have been split another way.
_SHARE_SPLIT_OTHERWISE = 0.2
_LN10 = math.log(10)


def fit_of(hypotheses: Hypotheses, seeded: list[Seeded], tries_others: bool) -> Fit:
    """With `tries_others`, the seed is also tried at other temperatures."""
    policy, asked, lenient = (
        hypotheses.policy,
        hypotheses.temperature,
        hypotheses.lenient,
    )
    unseeded = cache(partial(hypotheses.unseeded, lenient))
    scores: dict[str, BareScores] = {each.sampler: each.scores for each in seeded}
    scores[Hypothesis.GREEDY], scores[Hypothesis.ANY_SAMPLER] = (
        unseeded(0),
        unseeded(asked),
    )
    scores[Hypothesis.ANY_TEMPERATURE] = unseeded(max(asked, 1))
    if tries_others and scores[Hypothesis.GREEDY].log10_evidence(DEFAULT) >= 0:
        for found in hypotheses.seeded(lenient, _SEEDED_TEMPERATURES, SAMPLERS):
            for temperature, each in zip(_SEEDED_TEMPERATURES, found, strict=True):
                scores[Hypothesis.seeded(each.sampler, temperature)] = each.scores
    evidence = {name: each.log10_evidence(policy) for name, each in scores.items()}
    support = {}
    if policy.noise.rms > _NARROWER.noise.rms:
        winners = {name: s for name, s in scores.items() if s.rarity is None}
        support = {name: -s.log10_evidence(_NARROWER) for name, s in winners.items()}
    if policy.noise.rms > DEFAULT.noise.rms and asked:
        support[Hypothesis.ANY_SAMPLER] = -unseeded(asked, DEFAULT).log10_evidence(
            DEFAULT
        )
    if seeded:
        evidence[Hypothesis.IGNORES_SEED] = _log10_evidence_of_seeding(hypotheses)
    as_asked, colder, *grid = _log_likelihoods(hypotheses)
    evidence[Hypothesis.NOT_COLDER] = (colder - as_asked) / _LN10
    return Fit(
        tokens=int(np.count_nonzero(~hypotheses.asked.is_exempt)),
        doubtful_tokens=int(np.count_nonzero(hypotheses.exemptions.is_doubtful)),
        log10_evidence=evidence,
        log10_support=support,
        temperature=asked,
        log_likelihoods=np.round(grid, 3).tolist(),
    )


def allow_for_other_splits(fit: Fit) -> None:
    """One token more or less moves the seed's noise for all that follow. So one answer
    from text may speak against a seeded account by 10 to 1 at most."""
    fee = math.log10(1 + 9 * _SHARE_SPLIT_OTHERWISE)
    for name in filter(Hypothesis.sampler_of, fit.log10_evidence):
        fit.log10_evidence[name] = min(fit.log10_evidence[name], 1) - fee
        fit.log10_support[name] = max(fit.log10_support[name], -1)


def _log_likelihoods(hypotheses: Hypotheses) -> list[float]:
    asked, temperature = hypotheses.asked, hypotheses.temperature
    is_kept = asked.lists.ids >= 0
    if asked.filters is not None:
        is_kept &= Edges(asked.lists, asked.filters).slack() > 0
    own = (temperature or 1, _COLDER * temperature or 1, *temperatures.GRID)
    chances = temperatures.among_likeliest(asked.lists, hypotheses.tokens, is_kept, own)
    return chances[:, ~asked.is_exempt].sum(1).tolist()


def log10_evidence_of_padding(hypotheses: Hypotheses, has_ended: bool) -> float:
    """`has_ended` is whether an end token may have followed the last one."""
    is_end = np.isin(hypotheses.ids, list(hypotheses.rendering.end_ids))
    is_exempt, is_seen = hypotheses.exemptions.is_exempt, hypotheses.is_seen
    gains = ending.log_gains_of_going_on(
        hypotheses.lists,
        (is_end & ~is_exempt)[:, 1:],
        is_seen[:, 1:],
        max(hypotheses.temperature, 1),
        hypotheses.policy.noise,
    )
    is_bet = ~np.isnan(gains) & ~is_exempt[:, 0] & (is_seen | is_end)[:, 0]
    gains = np.where(is_end[:, 0], math.log(ending.HELD_BACK), gains)[is_bet]
    return float(gains.sum() + has_ended * math.log(ending.HELD_BACK)) / _LN10


def _log10_evidence_of_seeding(hypotheses: Hypotheses) -> float:
    """A seeded draw picks tokens whose noise is high, whichever model it is of."""
    lists = hypotheses.lists
    shift = (log_sum(lists.logprobs) - lists.token_at_most()).clip(0, 2) / 2
    wealth = [
        np.log1p(np.expm1(shift - np.exp(-noise[:, 0]) * np.expm1(shift)) / 2).sum()
        for sampler in SAMPLERS
        for noise in hypotheses.noises(sampler, hypotheses.tokens[:, None])
    ]
    return float(log_sum(np.array(wealth)) - math.log(len(wealth))) / _LN10
