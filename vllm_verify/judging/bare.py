# SPDX-License-Identifier: Apache-2.0
"""The steps of a validation, for an answer that has no artifact."""

import json

import numpy as np

from vllm_verify.choices import require_model
from vllm_verify.differences import (
    Difference,
    check_context,
    check_vocabulary,
    excuse_for,
    raise_gravest,
    raise_if_fraud,
)
from vllm_verify.judging.delivery import DeliveryCheck
from vllm_verify.judging.diagnosis import Diagnosis
from vllm_verify.judging.distance import BareDistance
from vllm_verify.judging.exempt_tokens import ExemptTokens
from vllm_verify.judging.hypotheses import Hypotheses
from vllm_verify.judging.layout import Layout
from vllm_verify.judging.lineup import LineupComparison, lineup_failure
from vllm_verify.judging.serving_faults import of_a_short_prompt, with_no_model
from vllm_verify.judging.stray_tokens import of_strays
from vllm_verify.judging.token_texts import spell_out
from vllm_verify.judging.tokens import AnswerTokens, find_tokens, top_logprobs
from vllm_verify.judging.tool_calls import first_doubtful
from vllm_verify.judging.trial import Trial
from vllm_verify.judging.validation import Validation
from vllm_verify.references import Rendering
from vllm_verify.references.call_log import CallLog, LoggedRendering, LoggedSuspect
from vllm_verify.scores.lists import Lists
from vllm_verify.verdicts import CheckFailed, Draw, Effect, Fault, Reason
from vllm_verify.wire.request import DISTANCE, SAMPLING_FIELDS

# Each such place can spoil the token before it too.
_POSITIONS_A_PLACE = 2
_OF_THE_PROMPT = Reason.PROMPT_DIFFERS, Reason.PROMPT_UNSTABLE
_VERDICTS_OF_FINDINGS = {
    "prompt_dropped": Reason.PROMPT_DIFFERS,
    "other_answer": Reason.PROMPT_DIFFERS,
    "setting_ignored": Reason.SETTING_IGNORED,
}


class BareValidation(Validation):
    _found: AnswerTokens

    async def run(self) -> None:
        """Fills in the result, and returns only if the answer is honest."""
        if self.job.records:
            self._record()
        try:
            await self._check_tokens()
        except CheckFailed as failure:
            if failure.fault is Fault.VALIDATOR and not self.job.is_pinned:
                raise  # Or what is wrong with the bill would stand for a verdict.
            self.failures.append(failure)
        seen = await self.off_loop(
            with_no_model, self.answer, self.job, self.constraints
        )
        self.note(*seen)
        if not self.result.distance:  # With no scores, only the count can tell.
            length = self.rendering.prompt_length
            self.note(of_a_short_prompt(self.answer, self.job, length))
        raise_gravest(self.failures, self.differences)
        if named := lineup_failure(self.result.lineup, self.policy.false_fraud_bound):
            raise named

    def _record(self) -> None:
        job, own = self.job, self.start_recording()
        log = CallLog(own["calls"], is_playing=False)
        self.suspects = [
            LoggedSuspect(each.name, logs={job.request.choice: log}, live=each)
            for each in self.suspects
        ]
        if job.reference is None:  # Or the body has the numbers already.
            # As text, since a request may hold strings that a result cannot.
            own["asks"] = json.dumps(self.constraints.model_dump(exclude_defaults=True))
            own["roles"] = sorted(job.request.roles)
            self.rendering = logged = LoggedRendering.recording(self.rendering, log)
            own["rendering"] = logged.facts()

    async def _check_tokens(self) -> None:
        answer, rendering, is_pinned = self.answer, self.rendering, self.job.is_pinned
        found = await find_tokens(answer, rendering, self.constraints, is_pinned)
        self._found, self.result.token_source = found, found.source
        check_vocabulary(np.array(found.tokens), rendering.vocab_size)
        delivery = DeliveryCheck(self, found)
        await delivery.run()
        raise_if_fraud(self.failures, self.differences)
        if DISTANCE not in self.job.stages:
            require_model()
        length = (rendering.prompt_length or 0) + len(found.tokens)
        check_context(length, rendering.context, is_pinned and found.source != "text")
        lists = await self._score(rendering, found)
        self._allow_for_unscored(len(lists))
        delivery.allow_for_hidden_start(lists)
        await self._judge(await self._measure(rendering, found, lists))

    async def _score(self, rendering: Rendering, found: AnswerTokens) -> Lists:
        listed, _ = await top_logprobs(self.answer, found, rendering.vocabulary)
        check_vocabulary(listed.max(1, initial=0), rendering.vocab_size)
        return await rendering.score(found.tokens, listed)

    async def _measure(
        self, rendering: Rendering, found: AnswerTokens, lists: Lists
    ) -> Trial:
        job, vocabulary = self.job, rendering.vocabulary
        scored = found.tokens[: len(lists)]
        # A reference may have learned the texts of its lists only now.
        ids, reported = await top_logprobs(self.answer, found, vocabulary)
        ids, reported = ids[: len(lists)], reported[: len(lists)]
        exemptions = await self._exemptions(found, lists)
        places = 1 + abs(found.surplus or 0) if found.source == "text" else 0
        hypotheses = Hypotheses(
            *(job, rendering, np.array(scored), lists, ids, reported, exemptions),
            self.policy,
            _POSITIONS_A_PLACE * places,
        )
        texts = None
        if job.per_position and vocabulary:
            texts = await vocabulary.texts(scored)
        elif job.per_position:
            texts = [f"[{token}]" for token in scored]
        may_end = not self.answer.is_cut and not self.constraints.stop
        may_end &= len(found.tokens) == len(scored) != job.request.max_tokens
        has_ended = may_end and found.tokens[-1] not in rendering.end_ids
        distance = BareDistance(hypotheses, self._is_promised(lists), has_ended)
        return await self.off_loop(distance.trial, self._counts, texts)

    async def _measure_after(self, other: Rendering) -> Trial:
        """A text is rebuilt by how its prompt ends, so its tokens are found anew."""
        if other.vocabulary and other.prompt:
            other.prompt_end = "".join(await other.vocabulary.texts(other.prompt[-2:]))
        found = await find_tokens(self.answer, other, self.constraints, False)
        if not len(lists := await self._score(other, found)):
            raise CheckFailed(Reason.LIMIT_EXCEEDED, "No token can be scored.")
        return await self._measure(other, found, lists)

    async def _judge(self, asked: Trial) -> None:
        job, result = self.job, self.result
        other_contexts = [
            each
            for each in self.differences
            if each.withholds_honest and each.can_change & Effect.TOKENS
        ]
        trial, finding = asked, None
        is_open = all(each.reason in _OF_THE_PROMPT for each in other_contexts)
        is_open &= not self.rendering.has_remote_media
        if asked.report and is_open and not job.is_pinned:
            diagnosis = Diagnosis(job, self.answer, asked, self._measure_after)
            trial, finding = await diagnosis.run()
        result.distance, result.sampler = trial.report, trial.sampler
        result.draw = trial.draw
        if trial.failure:
            self.failures.insert(0, trial.failure)
        self._list_unjudged(trial.hypotheses)
        if not result.distance:
            return
        if result.distance.positions:
            await spell_out(result.distance.positions, trial)
        if self.suspects or job.suspects:
            comparison = LineupComparison(asked.hypotheses, self._counts)
            result.lineup = await comparison.with_suspects(self.suspects)
        if trial is not asked:  # That explains its count too.
            result.findings = [f for f in result.findings if f.kind != "prompt"]
        elif other_contexts:
            result.distance.fit = None
        if self._is_plain():
            result.distance.counts_if_same_prompt = True
        self.note(finding)
        if finding and finding.kind in _VERDICTS_OF_FINDINGS:
            reason = _VERDICTS_OF_FINDINGS[finding.kind]
            self.differences.insert(
                0, Difference(reason, finding.detail, Effect.TOKENS)
            )
        else:
            self.note(of_strays(trial))

    @property
    def _counts(self) -> bool:
        return excuse_for(Effect.TOKENS, self.differences) is None

    def _is_plain(self) -> bool:
        """Whether nothing but another prompt could excuse its tokens."""
        others = [d for d in self.differences if d.reason not in _OF_THE_PROMPT]
        is_special = self.constraints.uses_tools or self.rendering.has_remote_media
        return not (is_special or excuse_for(Effect.TOKENS, others))

    async def _exemptions(self, found: AnswerTokens, lists: Lists) -> ExemptTokens:
        rendering, message = self.rendering, self.answer.message
        ids = np.column_stack((found.tokens[: len(lists)], lists.ids))
        layout, vocabulary = found.layout, rendering.vocabulary
        # What is cut short may be a call that no parser could finish.
        is_parsed = message.tool_calls or not self.answer.is_cut
        if not layout and vocabulary and self.constraints.uses_tools and is_parsed:
            layout = await Layout.of(found.tokens, message, vocabulary)
        exemptions = await ExemptTokens.of(self.constraints, rendering, ids, layout)
        if found.layout is None:
            return exemptions
        sampling = {**rendering.defaults, **self.job.request.sampling}
        temperature, is_as_billed = sampling.get("temperature", 1), found.surplus == 0
        first = first_doubtful(found.layout, lists, temperature, is_as_billed)
        return exemptions.of_rebuilt(found.layout, first)

    def _is_promised(self, lists: Lists) -> bool:
        rendering, stated = self.rendering, self.job.request.sampling
        is_stated = "temperature" in {*stated, *rendering.defaults}
        is_named = self.job.sampler is not None and (is_stated or lists.is_shaped)
        is_kept = is_named or (self.job.is_pinned and rendering.keeps_pins)
        return is_kept and self._found.source != "text"

    def _allow_for_unscored(self, scored: int) -> None:
        count = len(self._found.tokens)
        detail = f"The reference can score only {scored} of its {count} tokens."
        if not scored:
            raise CheckFailed(Reason.PARTIAL_EVIDENCE, detail)
        self.unchecked("choices.token_ids", when=scored < count)
        if 2 * scored < count:
            self.fail(Reason.PARTIAL_EVIDENCE, detail)

    def _list_unjudged(self, hypotheses: Hypotheses) -> None:
        result = self.result
        if result.distance and result.distance.mae is not None:
            result.unchecked = [n for n in result.unchecked if n != "choices.logprobs"]
        if result.draw is Draw.ANY and hypotheses.temperature:
            # Any colder or narrower draw passes too.
            self.unchecked(*(f"request.{n}" for n in ("seed", *SAMPLING_FIELDS)))
        elif hypotheses.asked.filters is None and hypotheses.temperature:
            self.unchecked("request.top_k", "request.top_p", "request.min_p")
        if not hypotheses.lists.is_shaped:
            self.unchecked(*(f"request.{n}" for n in hypotheses.exemptions.causes))
            is_off = hypotheses.sampling["repetition_penalty"] == 1
            self.unchecked("request.repetition_penalty", when=not is_off)
