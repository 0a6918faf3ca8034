# SPDX-License-Identifier: Apache-2.0
"""Asks of each suspect whether an answer is nearer to it than to the claimed model."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vllm_verify.evidence import lineup
from vllm_verify.evidence.pool import fraud_threshold
from vllm_verify.judging.hypotheses import Hypotheses, may_have_penalties
from vllm_verify.references.suspect_models import (
    RecordedSuspect,
    SuspectModel,
    problem_of,
)
from vllm_verify.result import Resemblance
from vllm_verify.samplers import SAMPLERS, V2, noises
from vllm_verify.scores import model_comparison
from vllm_verify.scores.lists import LARGEST_VOCABULARY, Lists
from vllm_verify.scores.measurements import Filters
from vllm_verify.scores.model_comparison import Pair
from vllm_verify.verdicts import BadRequest, CheckFailed, Draw, Reason
from vllm_verify.wire.canonical import hash_value
from vllm_verify.wire.request import PROMPT_FIELDS

# Answers to one prompt share their first contexts, and so the models' errors in them.
_OPENING_TOKENS = 24
# A policy grants about 1.5 times the honest noise.
_LEAST_GAP_OF_THE_POLICYS_NOISE = 0.75
# By how much the seed's numbers must explain the tokens better than others do.
_FOLLOWS_SEED_NATS, _FOLLOWS_SEED_SHARE = 8, 0.25


@dataclass
class LineupComparison:
    hypotheses: Hypotheses
    counts: bool

    async def with_suspects(
        self, suspects: Sequence[SuspectModel]
    ) -> list[Resemblance]:
        """A body's own replay of a suspect takes the place of its server."""
        job, hypotheses = self.hypotheses.job, self.hypotheses
        rendering, tokens = hypotheses.rendering, hypotheses.tokens.tolist()
        by_name = {each.name: each for each in suspects}
        by_name |= {name: RecordedSuspect(name) for name in job.suspects}

        async def compare(suspect: SuspectModel) -> Resemblance:
            try:
                lists = await suspect.score(job, rendering, tokens, hypotheses.lists)
            except BadRequest:
                raise
            except CheckFailed as failure:  # The verdict does not wait for a suspect.
                return Resemblance(name=suspect.name, problem=problem_of(failure))
            if not len(lists):
                return Resemblance(name=suspect.name, problem="It scored no token.")
            return await asyncio.to_thread(self.with_lists, suspect.name, lists)

        return await asyncio.gather(*map(compare, by_name.values()))

    @np.errstate(all="ignore")
    def with_lists(self, name: str, lists: Lists) -> Resemblance:
        """The suspect's `lists` may end early."""
        hypotheses, rows = self.hypotheses, slice(len(lists))
        pair = model_comparison.alike((hypotheses.lists.rows(rows), lists))
        pair, is_skipped = self._unmoved(pair)
        scores = {lineup.TOKENS: model_comparison.by_tokens(pair, is_skipped)}
        seeded, follows_seed = self._by_seed(pair)
        if seeded is not None:
            is_listed = model_comparison.is_listed_by_both(
                pair, hypotheses.tokens[rows]
            )
            scores[lineup.SEED] = np.where(is_listed, seeded, scores[lineup.TOKENS])
        ids = hypotheses.reported_ids[rows]
        ids = np.where(self._is_moved(ids), -1, ids)
        errors = model_comparison.logprob_errors(pair, ids, hypotheses.reported[rows])
        entry = Resemblance(name=name)
        if np.isfinite(errors).any():
            scores[lineup.LOGPROBS] = errors[0] - errors[1]
            entry.logprob_errors = tuple(np.sqrt(np.nanmean(errors**2, 1)).tolist())
        scores = {bet: np.where(is_skipped, 0, s) for bet, s in scores.items()}
        entry.passages = [
            lineup.passage_of(
                context, {bet: s[part] for bet, s in scores.items()}, follows_seed
            )
            for context, part in self._passages(name, len(lists))
        ]
        entry.log10_evidence = lineup.log10_mean(lineup.evidence_of(entry.passages))
        least = _LEAST_GAP_OF_THE_POLICYS_NOISE * hypotheses.policy.noise.nats
        entry.counts = self.counts and model_comparison.gap_between(pair) >= least
        return entry

    def _unmoved(self, pair: Pair) -> tuple[Pair, np.ndarray]:
        """Without the entries that a setting may have moved, and whether it may have
        moved the token."""
        first, second = (own.without(self._is_moved(own.ids)) for own in pair)
        tokens = self.hypotheses.tokens[: len(first), None]
        return (first, second), self._is_moved(tokens)[:, 0]

    def _is_moved(self, ids: np.ndarray) -> np.ndarray:
        hypotheses, rows = self.hypotheses, slice(len(ids))
        is_moved = np.zeros(ids.shape, dtype=bool)
        if hypotheses.exemptions.is_exempt.any():
            # Exemptions are known only for the claimed model's list.
            is_same = ids[:, :, None] == hypotheses.ids[rows, None]
            is_moved = (is_same & hypotheses.exemptions.is_exempt[rows, None]).any(2)
        if may_have_penalties(hypotheses.sampling):
            whole = np.pad(ids, ((0, len(hypotheses.tokens) - len(ids)), (0, 0)))
            is_moved = is_moved | hypotheses.history.has_seen(whole)[rows]
        return is_moved

    def _by_seed(self, pair: Pair) -> tuple[np.ndarray | None, bool]:
        """Under the draw of stock vLLM that the tokens follow, or else the first, and
        which of the two it is. Both models have the same say in that."""
        hypotheses, job = self.hypotheses, self.hypotheses.job
        if job.draw is not Draw.VLLM or not (temperature := hypotheses.temperature):
            return None, False
        filters = hypotheses.asked.filters or Filters(temperature)
        tokens = hypotheses.tokens[: len(pair[0])]
        ids = np.hstack([lists.ids for lists in pair])
        is_token = ids == tokens[:, None]  # The right way gives those the most noise.

        def chances(noise: np.ndarray) -> np.ndarray:
            halves = np.hsplit(temperature * noise, 2)
            return model_comparison.seeded_chances(pair, tokens, filters, halves)

        other_seed = job.request.seed + 1
        (other,) = noises(V2, other_seed, 1, ids, LARGEST_VOCABULARY)
        by_chance = chances(other).mean(0).sum()
        least = max(_FOLLOWS_SEED_NATS, -_FOLLOWS_SEED_SHARE * by_chance)
        found = []
        for sampler in [job.sampler] if job.sampler else SAMPLERS:
            ways = hypotheses.noises(sampler, ids)
            if not ways:
                continue
            best = chances(max(ways, key=lambda way: way[is_token].sum()))
            if best.mean(0).sum() - by_chance >= least:
                return best[1] - best[0], True
            found.append(best)
        return (found[0][1] - found[0][0] if found else None), False

    def _passages(self, name: str, count: int) -> Iterator[tuple[str, slice]]:
        fields = [self.hypotheses.job.sent.get(each) for each in PROMPT_FIELDS]
        prompt = self.hypotheses.rendering.prompt or fields
        yield hash_value([name, prompt])[:32], slice(_OPENING_TOKENS)
        if count > _OPENING_TOKENS:
            opening = self.hypotheses.tokens[:_OPENING_TOKENS].tolist()
            yield hash_value([name, prompt, opening])[:32], slice(_OPENING_TOKENS, None)


def lineup_failure(
    entries: list[Resemblance], false_fraud_bound: float
) -> CheckFailed | None:
    """It withholds `honest`. Only a ledger convicts, since it knows the controls."""
    nearest = max(entries, key=lambda entry: entry.log10_evidence, default=None)
    threshold = fraud_threshold(false_fraud_bound / max(len(entries), 1))
    if nearest is None or nearest.log10_evidence < threshold:
        return None
    return CheckFailed(
        Reason.DISTANCE_SUSPECT,
        f"The evidence that this answer is nearer to the suspect `{nearest.name}` than "
        f"to the model is 10^{nearest.log10_evidence:.1f}.",
    )
