# SPDX-License-Identifier: Apache-2.0
"""Scores an answer's tokens under each account of how they may have been drawn."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vllm_verify.evidence import other_seed
from vllm_verify.evidence.bare import RULED_OUT, BareScores
from vllm_verify.judging.exempt_tokens import ExemptTokens
from vllm_verify.policies.policy import Policy
from vllm_verify.references import Rendering
from vllm_verify.samplers import V1_CUDA, noises
from vllm_verify.scores.draw_assumptions import DrawAssumption, may_have_penalties
from vllm_verify.scores.history import History
from vllm_verify.scores.lists import Lists
from vllm_verify.scores.margins import Margins
from vllm_verify.scores.measurements import Filters, TokenErrors
from vllm_verify.scores.ranks import rank_errors
from vllm_verify.wire.request import SAMPLING_FIELDS, SentRequest, clamped

# One sampler that fits this well leaves no need to try the others.
_DECISIVE_LOG10 = -2
# Of a sampler's ways to draw, only those that lose least are worth a bet.
_NUM_WAYS = 2


class Candidates(NamedTuple):
    """The draw that an account is about."""

    lists: Lists
    is_exempt: np.ndarray
    """[n] Nobody bets on these positions."""
    filters: Filters | None
    """None where any filter may have been on."""


class Seeded(NamedTuple):
    sampler: str
    scores: BareScores
    log10_evidence: float


@dataclass
class Hypotheses:
    request: SentRequest
    rendering: Rendering
    tokens: np.ndarray
    lists: Lists
    exemptions: ExemptTokens
    policy: Policy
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
            or {"top_k", "top_p"} <= self.request.sampling.keys()
        )
        is_whole = is_known and not is_exempt.any() and not self.exemptions.causes
        return Candidates(lists, is_exempt[:, 0], filters if is_whole else None)

    @cached_property
    def lenient(self) -> Candidates:
        """What holds on every engine, whatever its defaults and whatever it ignores."""
        is_exempt = self.exemptions.is_exempt
        if may_have_penalties(self.request.sampling):
            is_exempt = is_exempt | self.is_seen
        is_masked = (self.lists.token == -np.inf) & bool(self.exemptions.causes)
        return Candidates(
            self.lists.without(is_exempt[:, 1:]), is_exempt[:, 0] | is_masked, None
        )

    def unseeded(
        self, field: Candidates, temperature: float, policy: Policy | None = None
    ) -> BareScores:
        if temperature == 0:
            token_errors = Margins(field.lists, self.tokens, None).token_errors()
        else:
            token_errors = rank_errors(
                field.lists, self.tokens, temperature, field.filters
            )
        return self._scores(field, token_errors, DrawAssumption(temperature), policy)

    def seeded(
        self, field: Candidates, temperatures: Sequence[float], samplers: Sequence[str]
    ) -> Iterator[list[Seeded]]:
        """For each sampler that could have drawn, its best way at each temperature."""
        margins = Margins(field.lists, self.tokens, field.filters)
        ids = np.column_stack((self.tokens, field.lists.ids))
        for sampler in samplers:
            if ways := self.noises(sampler, ids):
                found = [
                    self._best(sampler, field, margins, ways, t) for t in temperatures
                ]
                # Before a promised draw is held against it, no card is left untried.
                if list(samplers) == [V1_CUDA] and found[0].log10_evidence > 0:
                    ways = self.noises(sampler, ids, every_card=True)
                    found = [
                        self._best(sampler, field, margins, ways, t)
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
        field: Candidates,
        margins: Margins,
        ways: list[np.ndarray],
        temperature: float,
    ) -> Seeded:
        if len(ways) > _NUM_WAYS:
            losses = [margins.least(temperature * way).clip(0, 5).sum() for way in ways]
            ways = [ways[index] for index in np.argsort(losses)[:_NUM_WAYS]]
        draw, found = DrawAssumption(temperature, is_seeded=True), []
        for way in ways:
            scores = self._scores(field, margins.token_errors(temperature * way), draw)
            gains = other_seed.log_gains(
                margins.finalists(temperature * way, temperature),
                temperature,
                self.policy.noise,
                ~np.isnan(scores.columns.least_error),
            )
            scores = replace(scores, other_seed=gains)
            found.append(Seeded(sampler, scores, scores.log10_evidence(self.policy)))
        return min(found, key=lambda each: each.log10_evidence)

    def _scores(
        self,
        field: Candidates,
        token_errors: TokenErrors,
        draw: DrawAssumption,
        policy: Policy | None = None,
    ) -> BareScores:
        table = np.where(field.lists.token == -np.inf, RULED_OUT, token_errors)
        if np.isnan(table[:, ~field.is_exempt]).any():
            raise ArithmeticError("a token's error is not a number")
        table[:, field.is_exempt] = np.nan
        return BareScores.of(
            TokenErrors(*table), draw, policy or self.policy, self.num_doubtful
        )
