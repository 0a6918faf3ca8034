# SPDX-License-Identifier: Apache-2.0
"""Scores an answer's tokens under each hypothesis of how they may have been drawn."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vllm_verify.evidence import other_seed
from vllm_verify.evidence.bare import RULED_OUT, BareScores
from vllm_verify.evidence.cut_tokens import CutTokens
from vllm_verify.judging.exempt_tokens import ExemptTokens
from vllm_verify.policies.noise import MOST_NATS
from vllm_verify.policies.policy import Policy
from vllm_verify.references import Rendering
from vllm_verify.samplers import SAMPLERS, V1_CUDA, noises
from vllm_verify.scores.history import History
from vllm_verify.scores.lists import LARGEST_VOCABULARY, Lists
from vllm_verify.scores.margins import Margins
from vllm_verify.scores.measurements import Filters, TokenErrors
from vllm_verify.scores.ranks import rank_errors
from vllm_verify.scores.temperatures import coldest_possible
from vllm_verify.wire.request import SAMPLING_FIELDS, Job, clamped

# One sampler that fits this well leaves no need to try the others.
_DECISIVE_LOG10 = -2
# Of a sampler's ways to draw, only those that lose least are worth a bet.
_NUM_WAYS = 2
# How often the usual sampler is expected, where none is named.
_USUAL_SHARE = 0.8
# For a size that is not known. Gemma's is the largest, with some padding.
_LARGEST_KNOWN_VOCABULARY = 2**18
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"
OFF = {name: values[0] for name, values in SAMPLING_FIELDS.items()}


def may_have_penalties(stated: Mapping[str, float]) -> bool:
    """Unless each is stated to be off. Engines do not agree on what a penalty does, so
    one may have moved every token that has come before."""
    return any(stated.get(name) != OFF[name] for name in _PENALTIES)


class Candidates(NamedTuple):
    """The draw that a hypothesis is about."""

    lists: Lists
    is_exempt: np.ndarray
    """[n] Nobody bets on these positions."""
    filters: Filters | None
    """None where any filter may have been on."""


class Seeded(NamedTuple):
    sampler: str
    scores: BareScores
    noise: np.ndarray
    """[n, 1 + width] For the token, and then the list."""
    log_prior: float
    """Of this way, among all that an executor may have."""
    ways: list[np.ndarray]
    """The noise of each way of its sampler. The first is that of the largest cards."""


@dataclass
class Hypotheses:
    job: Job
    rendering: Rendering
    tokens: np.ndarray
    lists: Lists
    reported_ids: np.ndarray
    reported: np.ndarray
    """[n, width] The executor's own top logprobs."""
    exemptions: ExemptTokens
    policy: Policy
    num_doubtful: int = 0

    def __post_init__(self) -> None:
        # A temperature that is not known has divided the lists, and their errors too.
        if self.lists.is_filtered and "temperature" not in self.job.request.sampling:
            noise = self.policy.noise
            factor = 1 / coldest_possible(self.lists)
            wider = noise.scaled(min(factor, MOST_NATS / noise.nats))
            self.policy = self.policy.model_copy(update={"noise": wider})

    @cached_property
    def sampling(self) -> Mapping[str, float]:
        values = OFF | dict(self.rendering.defaults) | self.job.request.sampling
        return {name: clamped(name, values[name]) for name in OFF}

    @property
    def temperature(self) -> float:
        return self.sampling["temperature"]

    @cached_property
    def history(self) -> History:
        return History(self.rendering.prompt, self.tokens)

    @cached_property
    def ids(self) -> np.ndarray:
        """[n, 1 + width] The token, then the list."""
        return np.column_stack((self.tokens, self.lists.ids))

    @cached_property
    def is_seen(self) -> np.ndarray:
        return self.history.has_seen(self.ids)

    @cached_property
    def asked(self) -> Candidates:
        """The request with the model's defaults, as far as the lists can follow it."""
        lists, sampling = self.lists, self.sampling
        filters = Filters.of(sampling)
        if lists.is_shaped:
            return Candidates(
                lists, np.zeros(len(lists), bool) | self.exemptions.is_markup, filters
            )
        is_exempt = self.exemptions.is_exempt.copy()
        is_exempt[:, 0] ^= self.exemptions.is_doubtful
        presence, frequency = (
            sampling[f"{n}_penalty"] for n in ("presence", "frequency")
        )
        # A repetition penalty scales logits, whose offset logprobs have lost.
        if sampling["repetition_penalty"] != 1 or min(presence, frequency) < 0:
            is_exempt = is_exempt | self.is_seen
        lists = lists.without(is_exempt[:, 1:])
        if presence > 0 or frequency > 0:
            counts = self.history.counts(np.column_stack((self.tokens, lists.ids)))
            nats = presence * (counts > 0) + frequency * counts
            lists = lists.lowered(nats[:, 1:], nats[:, 0])
        is_known = (
            self.rendering.defaults
            or {"top_k", "top_p"} <= self.job.request.sampling.keys()
        )
        is_whole = is_known and not is_exempt.any() and not self.exemptions.causes
        return Candidates(lists, is_exempt[:, 0], filters if is_whole else None)

    @cached_property
    def lenient(self) -> Candidates:
        """What holds on every engine, whatever its defaults and whatever it ignores."""
        is_exempt = self.exemptions.is_exempt
        if may_have_penalties(self.job.request.sampling):
            is_exempt = is_exempt | self.is_seen
        is_masked = (self.lists.token == -np.inf) & bool(self.exemptions.causes)
        return Candidates(
            self.lists.without(is_exempt[:, 1:]), is_exempt[:, 0] | is_masked, None
        )

    @cached_property
    def cut_tokens(self) -> CutTokens | None:
        return CutTokens.of(self.asked.lists, self.tokens, self.asked.filters)

    def unseeded(self, candidates: Candidates, temperature: float) -> BareScores:
        lists, _, filters = candidates
        if temperature == 0:
            errors = Margins(lists, self.tokens, None).token_errors()
        else:
            errors = rank_errors(lists, self.tokens, temperature, filters)
        return self._scores(candidates, errors, temperature)

    @np.errstate(all="ignore")
    def seeded(self, named: str | None, usual: str) -> Seeded | None:
        """The way to draw that fits best, of that sampler or else of any."""
        margins = Margins(self.asked.lists, self.tokens, self.asked.filters)
        ids = np.column_stack((self.tokens, self.asked.lists.ids))
        found = []
        others = [sampler for sampler in SAMPLERS if sampler != usual]
        for sampler in [named] if named else [usual, *others]:
            if not (ways := self.noises(sampler, ids)):
                continue
            share = (
                _USUAL_SHARE if sampler == usual else (1 - _USUAL_SHARE) / len(others)
            )
            prior = 1 if named else share
            found.append(self._best(sampler, prior, margins, ways))
            # Before a promised draw is held against it, no card is left untried.
            if named == V1_CUDA and found[-1].scores.log10_evidence > 0:
                ways = self.noises(sampler, ids, every_card=True)
                found[-1] = self._best(sampler, prior, margins, ways)
            if found[-1].scores.log10_evidence < _DECISIVE_LOG10:
                break
        return min(found, key=lambda each: each.scores.log10_evidence, default=None)

    def noises(
        self, sampler: str, ids: np.ndarray, every_card: bool = False
    ) -> list[np.ndarray]:
        rendering, seed = self.rendering, self.job.request.seed
        # Each size that it may have adds ways to draw, of which a cheat gets the best.
        if (size := rendering.vocab_size) == LARGEST_VOCABULARY:
            size = _LARGEST_KNOWN_VOCABULARY
        return noises(sampler, seed, rendering.prompt_length, ids, size, every_card)

    def _best(
        self, sampler: str, prior: float, margins: Margins, ways: list[np.ndarray]
    ) -> Seeded:
        temperature, log_prior = self.temperature, math.log(prior / len(ways))
        if len(nearest := ways) > _NUM_WAYS:
            losses = [margins.least(temperature * way).clip(0, 5).sum() for way in ways]
            nearest = [ways[index] for index in np.argsort(losses)[:_NUM_WAYS]]
        found = []
        for way in nearest:
            errors = margins.token_errors(temperature * way)
            scores = self._scores(self.asked, errors, temperature, is_seeded=True)
            gains = other_seed.log_gains(
                margins.finalists(temperature * way, temperature),
                temperature,
                self.policy.noise,
                ~np.isnan(scores.columns.least_error),
            )
            bets = [("seed", gains)]
            if cuts := self.cut_tokens:
                bets.append(("cut_tokens", cuts.log_gains(self.policy.noise)))
            scores = replace(scores, own_bets=bets)
            found.append(Seeded(sampler, scores, way, log_prior, ways))
        return min(found, key=lambda each: each.scores.log10_evidence)

    def _scores(
        self,
        candidates: Candidates,
        token_errors: TokenErrors,
        temperature: float,
        is_seeded: bool = False,
    ) -> BareScores:
        table = np.where(candidates.lists.token == -np.inf, RULED_OUT, token_errors)
        if np.isnan(table[:, ~candidates.is_exempt]).any():
            raise ArithmeticError("a token's error is not a number")
        table[:, candidates.is_exempt] = np.nan
        return BareScores.of(
            TokenErrors(*table), temperature, self.policy, is_seeded, self.num_doubtful
        )
