# SPDX-License-Identifier: Apache-2.0
"""Where an answer does not fit its prompt, finds by experiment one that it does."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from math import log

import numpy as np

from vllm_verify.display.text import counted
from vllm_verify.evidence.pool import pooled_evidence
from vllm_verify.judging.other_prompts import (
    DROPPED,
    OtherPrompt,
    OtherPrompts,
    shared_ends,
)
from vllm_verify.judging.serving_faults import may_ask_for_it, of_a_short_prompt
from vllm_verify.judging.trial import Trial
from vllm_verify.references import Rendering
from vllm_verify.result import Finding
from vllm_verify.verdicts import CheckFailed, Reason
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.request import Job
from vllm_verify.wire.thinking import switch_in

MOST_EXPERIMENTS = 5
# All in nats: log odds of about 3, 20 and 3,000 to 1.
_DOUBT, _CLEAR, _DECISIVE = 1, 3, 8
_DOUBT_LOG10 = 0.5
_OPENING_TOKENS, _SURPRISE_NATS, _COMPARED_TOKENS = 8, 10, 48
_COLDEST = 0.7
# A provider's filters are not known, so a bet takes only this share of the log odds.
_BET = 0.7
_EVIDENCE = "log10_evidence", "log10_evidence_as_drawn", "log10_evidence_of_logprobs"


@dataclass
class Diagnosis:
    job: Job
    answer: BareAnswer
    asked: Trial
    """After the request's own prompt."""
    measure: Callable[[Rendering], Awaitable[Trial]]

    async def run(self) -> tuple[Trial, Finding | None]:
        """The trial on which the model is judged, and what the provider has done."""
        asked, rendering = self.asked, self._rendering
        is_doubtful = self._shown is not None or self._is_misfit
        if not is_doubtful and (self._length is None or asked.misfit < -_DECISIVE):
            return asked, None
        if not rendering.scores_other_prompts:
            return asked, self._short(asked.misfit > _DECISIVE)
        others = OtherPrompts(self.job, rendering, self._length, self._shown)
        tried = await self._experiments(others, MOST_EXPERIMENTS if is_doubtful else 1)
        other, best = max(tried, key=lambda t: t[1].score, default=(None, asked))
        if other and self._explains(other, best):
            return _no_worse(best, asked), self._finding(other, best)
        if tried and self._length is not None and asked.report:
            # The count alone has picked the first, so its odds may be added up.
            other, first = tried[0]
            is_fit = first.misfit < _DOUBT and first.log10_evidence <= _DOUBT_LOG10
            if other.kind == DROPPED and is_fit:
                asked.report.other_prompt = self._finding(other, first)
        if finding := await self._of_another_question(others):
            return _set_aside(asked), finding
        is_whole = not is_doubtful and best.score < asked.score - _CLEAR
        return asked, None if is_whole else self._short(False)

    async def _experiments(
        self, others: OtherPrompts, most: int
    ) -> list[tuple[OtherPrompt, Trial]]:
        tried = []
        for other in await others.likeliest(most):
            try:
                trial = await self.measure(self._rendering.with_prompt(other.tokens))
            except CheckFailed as failure:
                if failure.reason is not Reason.LIMIT_EXCEEDED:
                    raise
            else:
                tried.append((other, trial))
        return tried

    def _explains(self, other: OtherPrompt, trial: Trial) -> bool:
        """To fit better is not enough, since a smaller model may ignore what it is
        told. The error has to be honest too, and with no count to go by, clearly so."""
        lead = trial.score - self.asked.score
        needs_proof = other.kind == DROPPED and self._length is None
        return (
            lead > (-_DOUBT if self._shown else _DECISIVE)
            and trial.log10_evidence <= _DOUBT_LOG10
            and trial.worst_misfit < _DOUBT
            and trial.misfit < (-_CLEAR if needs_proof else _DOUBT)
        )

    def _finding(self, other: OtherPrompt, trial: Trial) -> Finding | None:
        if other.kind is None:
            return None
        prompt = self._rendering.prompt or []
        size = len(prompt) - len(other.tokens)
        if size <= 0:  # The template has put something in its place.
            size = len(prompt) - sum(shared_ends(prompt, other.tokens))
        detail = f"{other.cause} The answer was scored on the prompt that results"
        if other.kind == DROPPED:
            detail += f", which lacks {size:,} of {counted(len(prompt), 'token')}"
        return Finding(
            kind=other.kind,
            size=size,
            detail=f"{detail}.",
            cause=other.cause,
            is_providers=not may_ask_for_it(self.job),
            log10_evidence=round(_BET * (trial.score - self.asked.score) / log(10), 2),
        )

    async def _of_another_question(self, others: OtherPrompts) -> Finding | None:
        """A swapped model still answers the question, so that makes its tokens far
        likelier. An answer to another question is likelier with none."""
        hypotheses = self.asked.hypotheses
        temperature = max(hypotheses.temperature, 1)
        own = hypotheses.lists.log_chances(temperature)[:_COMPARED_TOKENS]
        is_free = ~hypotheses.asked.is_exempt[:_COMPARED_TOKENS]
        if not (self._opens_oddly and (prompt := await others.without_question())):
            return None
        tokens = hypotheses.tokens[:_COMPARED_TOKENS].tolist()
        unlisted = np.empty((len(tokens), 0), dtype=np.int64)
        lists = await self._rendering.with_prompt(prompt).score(tokens, unlisted)
        gains = lists.log_chances(temperature) - own[: len(lists)]
        if not gains[is_free[: len(lists)]].sum() > _CLEAR:
            return None
        return Finding(
            kind="other_answer",
            size=len(hypotheses.tokens),
            detail="It answers another question: it is likelier after none than this.",
            is_providers=True,
        )

    def _short(self, tokens_differ: bool) -> Finding | None:
        expected = self._rendering.prompt_length
        return of_a_short_prompt(self.answer, self.job, expected, tokens_differ)

    @property
    def _is_misfit(self) -> bool:
        asked = self.asked
        # An ignored switch may leave the length as it is, and so the seed's noise.
        misfit = asked.worst_misfit if switch_in(self.job.sent) else asked.misfit
        has_error = misfit > _DOUBT or asked.log10_evidence > _DOUBT_LOG10
        return has_error or self._opens_oddly

    @cached_property
    def _opens_oddly(self) -> bool:
        """Another prompt shows most in the first tokens, which soon make a context of
        their own."""
        lists, is_exempt, _ = self.asked.hypotheses.asked
        chances = lists.log_chances(max(self.asked.hypotheses.temperature, _COLDEST))
        return bool((~is_exempt & (chances < -_SURPRISE_NATS))[:_OPENING_TOKENS].any())

    @property
    def _rendering(self) -> Rendering:
        return self.asked.hypotheses.rendering

    @cached_property
    def _shown(self) -> list[int] | None:
        """The provider's prompt, if it gives one that is not ours."""
        ours, size = self._rendering.prompt, self._rendering.vocab_size
        for ids in self.answer.prompt_token_ids if ours else ():
            valid = [token for token in ids if token is not None and 0 <= token < size]
            if ids and ids != ours and ids == valid:
                return valid
        return None

    @cached_property
    def _length(self) -> int | None:
        """Its count, if that is not ours."""
        if self._shown:
            return len(self._shown)
        usage, ours = self.answer.usage, self._rendering.prompt_length
        if not usage or not usage.prompt_tokens or self.answer.prompt_token_ids:
            return None
        count = usage.prompt_tokens
        return None if ours in (count, count + self.answer.cached_tokens) else count


def _set_aside(trial: Trial) -> Trial:
    """It says nothing of the model. To leave out only evidence against it is safe."""
    if report := trial.report:
        report.counts &= pooled_evidence(report) < 0
        report.fit = None
    return trial


def _no_worse(trial: Trial, asked: Trial) -> Trial:
    """The prompt was picked by the answer, so its evidence is no e-value by itself. It
    is one if it is at most that under the request's own prompt."""
    own, first = trial.report, asked.report
    if own and first and own.fit and first.fit:
        for name in _EVIDENCE:
            both = getattr(own, name), getattr(first, name)
            setattr(own, name, None if None in both else min(both))
        own.opening, own.fit.key = first.opening, first.fit.key  # It counts once.
    return trial
