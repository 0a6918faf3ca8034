# SPDX-License-Identifier: Apache-2.0
"""Measures a bare answer's error, and its other habits, for those who pool them."""

import math
from collections.abc import Callable

import numpy as np

from vllm_verify.evidence import ending, error_sizes
from vllm_verify.judging.hypotheses import Candidates, Hypotheses, Seeded
from vllm_verify.result import Likelihoods
from vllm_verify.scores import temperatures
from vllm_verify.scores.filters import Edges
from vllm_verify.scores.margins import Margins
from vllm_verify.scores.measurements import Filters

_NUM_RIVALS = 5
# The narrowest that a provider's own filters are taken to be.
_NARROWEST = {"top_p": 0.8, "top_k": 20, "min_p": 0.05}
# An entry that is nearer to a filter's edge may have been cut.
_SURELY_KEPT_NATS = 0.3
# A provider may follow the seed at a temperature of its own.
_OTHER_TEMPERATURES = 0.2, 0.4, 0.6, 0.8, 1.0, 1.25
# One of those may well fit this much better by chance.
_BY_CHANCE_NATS = 2
# The share of a fleet's cards that have a thread for each id.
_LARGE_CARDS = 0.9


def of_greedy(candidates: Candidates, tokens: np.ndarray) -> Likelihoods:
    scores = candidates.lists.logprobs[:, :_NUM_RIVALS]
    return error_sizes.packed(
        error_sizes.of_choices(scores, _is_token(candidates, tokens))
    )


def of_seeded(hypotheses: Hypotheses, draw: Seeded, is_promised: bool) -> Likelihoods:
    """Another draw than the executor's only adds to the error, so any may clear it. To
    accuse it, the draw must explain the tokens better than any other story does."""
    filters = is_promised and hypotheses.asked.filters
    given = _given_noise(hypotheses, filters or _narrowest_filters(hypotheses))

    def at(temperature: float) -> np.ndarray:
        return given(temperature * draw.noise)

    own = at(hypotheses.temperature)
    if is_promised:
        return error_sizes.packed(own, log_prior=draw.log_prior)
    unseeded = np.full(len(own), at(0).max())
    excused = np.max([own, unseeded, *map(at, _OTHER_TEMPERATURES)], axis=0)
    is_followed = own.max() > max(
        unseeded[0] - draw.log_prior, excused.max() - _BY_CHANCE_NATS
    )
    return error_sizes.packed(
        own, excused, log_prior=draw.log_prior, is_followed=is_followed
    )


def of_replayed(hypotheses: Hypotheses, draw: Seeded, is_promised: bool) -> Likelihoods:
    """Where a replay or its request fixes the temperature, the only other story is that
    of another seed."""
    filters = hypotheses.asked.filters or _narrowest_filters(hypotheses)
    given, cuts = _given_noise(hypotheses, filters), hypotheses.cut_tokens
    own, of_large_cards = (
        given(hypotheses.temperature * noise) for noise in (draw.noise, draw.ways[0])
    )
    # The way that fits best is often a small card's by luck, and then hardly better.
    lag = math.exp(min(of_large_cards.max() - own.max(), 0))
    weight = _LARGE_CARDS * len(draw.ways) * lag + 1 - _LARGE_CARDS
    log_prior = draw.log_prior + math.log(weight)
    unseeded = (
        -math.inf if is_promised else given(0 * draw.noise).max() - _BY_CHANCE_NATS
    )
    of_cuts = cuts.of_sizes() if cuts else 0
    # To pick the best way favours the executor, so only the bet for it pays the prior.
    excused = np.maximum(own, unseeded) + of_cuts + log_prior
    return error_sizes.packed(
        own + of_cuts, excused, log_prior=log_prior, is_followed=own.max() > unseeded
    )


def _given_noise(
    hypotheses: Hypotheses, filters: Filters
) -> Callable[[np.ndarray], np.ndarray]:
    """The likelihood of each size of error, from a draw's noise in nats."""
    asked = hypotheses.asked
    is_kept = Edges(asked.lists, filters).slack() > _SURELY_KEPT_NATS
    scores = np.where(is_kept, asked.lists.logprobs, -np.inf)[:, :_NUM_RIVALS]
    is_token = _is_token(asked, hypotheses.tokens)
    return lambda noise: error_sizes.of_choices(
        scores + noise[:, 1 : 1 + _NUM_RIVALS], is_token
    )


def _narrowest_filters(hypotheses: Hypotheses) -> Filters:
    """Those that were stated, and else none that would have cut the drawn tokens."""
    temperature, lists = hypotheses.temperature, hypotheses.asked.lists
    seen = Margins(lists, hypotheses.tokens, None).narrowest_filters(temperature)
    assumed = _NARROWEST | {"top_p": max(_NARROWEST["top_p"], seen.top_p)}
    stated = {
        name: hypotheses.sampling[name] for name in hypotheses.job.request.sampling
    }
    rule = assumed | stated | {"temperature": temperature}
    return Filters.of(rule)


def _is_token(candidates: Candidates, tokens: np.ndarray) -> np.ndarray:
    is_token = candidates.lists.ids[:, :_NUM_RIVALS] == tokens[:, None]
    return is_token & ~candidates.is_exempt[:, None]


def log_likelihoods_of_temperatures(hypotheses: Hypotheses) -> list[float]:
    asked = hypotheses.asked
    is_kept = asked.lists.ids >= 0
    if asked.filters is not None:
        is_kept &= Edges(asked.lists, asked.filters).slack() > 0
    chances = temperatures.among_likeliest(
        asked.lists, hypotheses.tokens, is_kept, temperatures.GRID
    )
    return chances[:, ~asked.is_exempt].sum(1).round(3).tolist()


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
    return float(gains.sum() + has_ended * math.log(ending.HELD_BACK)) / math.log(10)
