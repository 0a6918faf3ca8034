# SPDX-License-Identifier: Apache-2.0
"""Scores an answer's tokens under each account of how they may have been drawn."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vllm_verify.evidence import other_seed
from vllm_verify.evidence.bare import RULED_OUT, BareScores
from vllm_verify.judging.freedom import Freedom
from vllm_verify.policies.policy import NoisePolicy
from vllm_verify.references import Rendering
from vllm_verify.samplers import V1_CUDA, noises
from vllm_verify.scores.contest import Contest
from vllm_verify.scores.history import History
from vllm_verify.scores.lists import Lists
from vllm_verify.scores.measurements import Filters, Standings, View
from vllm_verify.scores.ranks import rank_standings
from vllm_verify.scores.views import as_any_engine_may
from vllm_verify.wire.request import SAMPLING_FIELDS, SentRequest, clamped

# One sampler that fits this well leaves no need to try the others.
_DECISIVE_LOG10 = -2
# Of a sampler's ways to draw, only those that lose least are worth a bet.
_NUM_WAYS = 2


class Field(NamedTuple):
    """The draw that an account is about."""

    lists: Lists
    is_free: np.ndarray
    """[n] Nobody bets on these positions."""
    filters: Filters | None
    """None where any filter may have been on."""


class Seeded(NamedTuple):
    sampler: str
    scores: BareScores
    log10_evidence: float


@dataclass
class Accounts:
    request: SentRequest
    rendering: Rendering
    tokens: np.ndarray
    lists: Lists
    freedom: Freedom
    policy: NoisePolicy
    num_doubtful: int = 0

    @cached_property
    def sampling(self) -> Mapping[str, float]:
        off = {name: values[0] for name, values in SAMPLING_FIELDS.items()}
        values = off | dict(self.rendering.defaults) | self.request.sampling
        return {name: clamped(name, values[name]) for name in off}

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
    def asked(self) -> Field:
        """The request with the model's defaults, as far as the lists can follow it."""
        lists, sampling = self.lists, self.sampling
        top_k = int(min(sampling["top_k"], 2**31))
        filters = Filters(self.temperature, sampling["top_p"], top_k, sampling["min_p"])
        if lists.is_shaped:
            return Field(
                lists, np.zeros(len(lists), bool) | self.freedom.is_markup, filters
            )
        is_free = self.freedom.is_free.copy()
        is_free[:, 0] ^= self.freedom.is_doubtful
        presence, frequency = (
            sampling[f"{n}_penalty"] for n in ("presence", "frequency")
        )
        # A repetition penalty scales logits, whose offset logprobs have lost.
        if sampling["repetition_penalty"] != 1 or min(presence, frequency) < 0:
            is_free = is_free | self.is_seen
        lists = lists.without(is_free[:, 1:])
        if presence > 0 or frequency > 0:
            counts = self.history.counts(np.column_stack((self.tokens, lists.ids)))
            nats = presence * (counts > 0) + frequency * counts
            lists = lists.lowered(nats[:, 1:], nats[:, 0])
        is_known = (
            self.rendering.defaults
            or {"top_k", "top_p"} <= self.request.sampling.keys()
        )
        is_whole = is_known and not is_free.any() and not self.freedom.causes
        return Field(lists, is_free[:, 0], filters if is_whole else None)

    @cached_property
    def lenient(self) -> Field:
        """What holds on every engine, whatever its defaults and whatever it ignores."""
        is_free = self.freedom.is_free
        if as_any_engine_may(self.request.sampling).frees_seen:
            is_free = is_free | self.is_seen
        is_masked = (self.lists.token == -np.inf) & bool(self.freedom.causes)
        return Field(
            self.lists.without(is_free[:, 1:]), is_free[:, 0] | is_masked, None
        )

    def unseeded(
        self, field: Field, temperature: float, policy: NoisePolicy | None = None
    ) -> BareScores:
        if temperature == 0:
            standings = Contest(field.lists, self.tokens, None).standings()
        else:
            standings = rank_standings(
                field.lists, self.tokens, temperature, field.filters
            )
        return self._scores(
            field, standings, View(Filters(temperature), temperature), policy
        )

    def seeded(
        self, field: Field, temperatures: Sequence[float], samplers: Sequence[str]
    ) -> Iterator[list[Seeded]]:
        """For each sampler that could have drawn, its best way at each temperature."""
        contest = Contest(field.lists, self.tokens, field.filters)
        ids = np.column_stack((self.tokens, field.lists.ids))
        for sampler in samplers:
            if ways := self.noises(sampler, ids):
                found = [
                    self._best(sampler, field, contest, ways, t) for t in temperatures
                ]
                # Before a promised draw is held against it, no card is left untried.
                if list(samplers) == [V1_CUDA] and found[0].log10_evidence > 0:
                    ways = self.noises(sampler, ids, every_card=True)
                    found = [
                        self._best(sampler, field, contest, ways, t)
                        for t in temperatures
                    ]
                yield found
                if min(each.log10_evidence for each in found) < _DECISIVE_LOG10:
                    return

    def noises(
        self, sampler: str, ids: np.ndarray, every_card: bool = False
    ) -> list[np.ndarray]:
        rendering, seed = self.rendering, self.request.seed
        return noises(
            sampler,
            seed,
            rendering.prompt_length,
            ids,
            rendering.vocab_size,
            every_card,
        )

    def _best(
        self,
        sampler: str,
        field: Field,
        contest: Contest,
        ways: list[np.ndarray],
        temperature: float,
    ) -> Seeded:
        if len(ways) > _NUM_WAYS:
            losses = [contest.least(temperature * way).clip(0, 5).sum() for way in ways]
            ways = [ways[index] for index in np.argsort(losses)[:_NUM_WAYS]]
        view, found = View(Filters(temperature), temperature, True), []
        for way in ways:
            scores = self._scores(field, contest.standings(temperature * way), view)
            gains = other_seed.log_gains(
                contest.finalists(temperature * way, temperature),
                temperature,
                self.policy.noise,
                ~np.isnan(scores.columns.least_error),
            )
            scores = replace(scores, other_seed=gains)
            found.append(Seeded(sampler, scores, scores.log10_evidence(self.policy)))
        return min(found, key=lambda each: each.log10_evidence)

    def _scores(
        self,
        field: Field,
        standings: Standings,
        view: View,
        policy: NoisePolicy | None = None,
    ) -> BareScores:
        table = np.where(field.lists.token == -np.inf, RULED_OUT, standings)
        if np.isnan(table[:, ~field.is_free]).any():
            raise ArithmeticError("a token's standing is not a number")
        table[:, field.is_free] = np.nan
        return BareScores.of(
            Standings(*table), view, policy or self.policy, self.num_doubtful
        )
