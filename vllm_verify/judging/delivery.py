# SPDX-License-Identifier: Apache-2.0
"""Holds what was delivered and billed to the tokens of a bare answer."""

from dataclasses import replace
from functools import partial

from vllm_verify.differences import Difference
from vllm_verify.judging import findings
from vllm_verify.judging.prompts import unfollowed_fields
from vllm_verify.judging.rebuilt_turn import opens_a_thought
from vllm_verify.judging.tokens import NOT_REBUILT, AnswerTokens
from vllm_verify.judging.validation import Validation
from vllm_verify.scores.lists import Lists
from vllm_verify.verdicts import Fault, Reason
from vllm_verify.wire.message import HIDDEN_REASONING

# A text may be tokenised in other ways than ours. Up to this share of its count is put
# down to that, and more to tokens that the answer hides.
_RETOKENISED_SHARE = 0.05
_RETOKENISED_TOKENS = 2
# So may this share of a call's markup be, which a model is free to space as it likes.
_RESPELT_SHARE = 0.5
# A first token this far behind is what an answer has after a hidden `<think>`.
_HIDDEN_START_NATS = 5
_BESIDE_TEXT = Reason.USAGE_MISMATCH, Reason.SETUP_DIFFERS, Reason.RESPONSE_REWRITTEN


class DeliveryCheck:
    """Under a pin a mismatch is proof. With none, it is a finding."""

    def __init__(self, case: Validation, found: AnswerTokens) -> None:
        self.case, self.found, self.result = case, found, case.result
        self.job, self.answer = case.job, case.answer
        self.constraints, self.rendering = case.constraints, case.rendering

    async def run(self) -> None:
        answer, found = self.answer, self.found
        extras = replace(answer.extras, token_ids=())
        extras = extras.held_to(self.job.request.roles, list)
        for anomaly in extras.anomalies[:1]:
            self.case.differences.append(Difference(Reason.RESPONSE_REWRITTEN, anomaly))
        self.result.unchecked = sorted(extras.unchecked)
        if not (answer.prompt_token_ids and self.rendering.prompt):
            self.case.unchecked("request.prompt")
        unfollowed = unfollowed_fields(self.job, answer)
        self.case.unchecked(*(f"request.{name}" for name in unfollowed))
        self.case.unchecked("choices.artifact", when=answer.has_artifact)
        if answer.finish_reason == "abort":
            fault = Fault.EXECUTOR if self.job.is_pinned else None
            self.case.fail(Reason.INCOMPLETE_STREAM, "The executor aborted.", fault)
        if found.source == "text":
            await self._allow_for_text()
        if self.job.is_pinned:
            self._check_usage()
            if found.source != "text":
                failures = await self.rendering.check_delivery(answer, found.tokens)
                self.case.failures += failures or []
                self.result.text_checked = not failures
        else:
            await self._note_discrepancies()

    def allow_for_hidden_start(self, lists: Lists) -> None:
        noted = self.result.findings
        is_hidden = lists.logprobs[0, 0] - lists.token_at_most()[0] > _HIDDEN_START_NATS
        if self.found.surplus and is_hidden:
            self.case.hides("The answer's first tokens seem to be hidden.")
            self.case.unchecked(HIDDEN_REASONING, when=not any(self.answer.message[1:]))
        if (
            is_hidden
            or self.answer.message.tool_calls
            or not self.constraints.include_reasoning
            or HIDDEN_REASONING in self.result.unchecked
        ):
            for each in noted:
                if each.kind == "billing" and self.found.source == "text":
                    each.kind = "hidden"

    def _check_usage(self) -> None:
        """Under a pin, the executor counts as this server does."""
        if self.answer.usage is None:
            return
        prompt, billed, total = self.answer.usage
        count, limit = len(self.found.tokens), self.job.request.max_tokens
        if total != prompt + billed:
            self.case.fail(
                Reason.USAGE_MISMATCH, "`usage.total_tokens` is not the sum."
            )
        elif self.found.source != "text" and billed != count:
            detail = f"`usage` claims {billed} completion tokens, and not {count}."
            self.case.fail(Reason.USAGE_MISMATCH, detail)
        elif limit is not None and billed > limit:
            detail = f"The answer has {billed} tokens, but `max_tokens` is {limit}."
            self.case.fail(Reason.FINISH_MISMATCH, detail)

    async def _note_discrepancies(self) -> None:
        answer, found, rendering = self.answer, self.found, self.rendering
        limit, noted = self.job.request.max_tokens, self.result.findings
        noted += findings.of_the_bill(answer, found, rendering, limit)
        if found.source != "text":
            noted += findings.of_the_ending(
                answer, found.tokens, rendering, self.constraints
            )
            await self._check_wording()
        for each in noted:
            if each.kind in ("wording", "ending", "finish_reason"):
                self.case.fail(Reason.TEXT_DIFFERS, each.detail)
            elif each.kind == "billing" and each.size > self._usual_surplus:
                if found.source != "text":
                    self.case.fail(Reason.BILL_DIFFERS, each.detail)
                    self.case.excuse(
                        Reason.BILL_DIFFERS, "It may hide some of its tokens."
                    )
            elif each.kind == "total" and found.source == "text":
                self._hides_reasoning(
                    "`usage` seems to count reasoning that the answer hides."
                )
            elif each.kind == "total" and found.source == "logprobs":
                detail = "But `usage` seems to count reasoning that `logprobs` lack."
                self.case.excuse(Reason.PARTIAL_EVIDENCE, detail)
            elif each.kind == "prompt" and each.size > 1 and answer.prompt_token_ids:
                self.case.fail(Reason.BILL_DIFFERS, each.detail)

    async def _check_wording(self) -> None:
        answer, rendering, tokens = self.answer, self.rendering, self.found.tokens
        failures = await rendering.check_delivery(answer, tokens)
        if failures is not None and all(f.reason in _BESIDE_TEXT for f in failures):
            self.result.text_checked = True
            return
        if rendering.vocabulary is None:
            self.case.unchecked("choices.message")
            return
        ends = {*rendering.end_ids, *self.constraints.stop_token_ids}
        spelt = await rendering.vocabulary.decode([t for t in tokens if t not in ends])
        message = answer.message._replace(
            content=answer.message.content.removeprefix(rendering.echo)
        )
        compare = partial(findings.of_the_wording, message, spelt, self.constraints)
        if differing := list(compare()):  # Each token's text may cost a call.
            differing = list(compare(await rendering.vocabulary.texts(tokens)))
        self.result.findings += differing
        if differing:
            self.result.expected_text = spelt
        self.result.text_checked = not differing and not message.tool_calls
        self.case.unchecked("choices.message.tool_calls", when=bool(message.tool_calls))
        if differing and answer.usage is None and answer.chunk_sizes is not None:
            detail = "But with no `usage`, the stream may have lost some of its ids."
            self.case.excuse(Reason.INCOMPLETE_STREAM, detail)

    @property
    def _usual_surplus(self) -> float:
        if self.found.source != "text":
            return 1
        usual = _RETOKENISED_TOKENS + _RETOKENISED_SHARE * len(self.found.tokens)
        if (layout := self.found.layout) and layout.has_calls:
            return usual + _RESPELT_SHARE * int((layout.owners < 0).sum())
        return usual

    async def _allow_for_text(self) -> None:
        """The tokens were made from the text, so there is nothing to bind."""
        surplus, message = self.found.surplus, self.answer.message
        self.result.text_checked = not message.tool_calls
        self.case.unchecked("choices.finish_reason", "choices.token_ids", "usage")
        self.case.unchecked("choices.message.tool_calls", when=bool(message.tool_calls))
        if await self._has_hidden_reasoning():
            self._hides_reasoning(
                "The answer's reasoning is hidden, and what follows it cannot be "
                "judged without it."
            )
        if message.tool_calls and not self.found.has_rebuilt_calls:
            self.case.hides(NOT_REBUILT)
        if surplus is None:
            detail = "But with no `usage`, the answer may hide some of its tokens."
            self.case.excuse(Reason.PARTIAL_EVIDENCE, detail)
        elif abs(surplus) > self._usual_surplus:
            self.case.hides(
                f"`usage` is {abs(surplus)} tokens from what the text explains, so the "
                "answer hides some, or was tokenised in another way."
            )

    async def _has_hidden_reasoning(self) -> bool:
        answer, surplus = self.answer, self.found.surplus
        vocabulary = self.rendering.vocabulary
        if HIDDEN_REASONING in answer.extras.unchecked:
            return True
        if surplus is None or surplus <= 0:
            return False
        if answer.message.reasoning:  # It may be a summary.
            return (
                answer.reasoning_tokens > len(self.found.tokens) + self._usual_surplus
            )
        if answer.reasoning_tokens:
            return True
        is_asked = not self.constraints.include_reasoning or bool(
            vocabulary and await opens_a_thought(self.rendering, vocabulary)
        )
        return is_asked and surplus > self._usual_surplus

    def _hides_reasoning(self, detail: str) -> None:
        self.case.hides(detail)
        self.case.unchecked(HIDDEN_REASONING)
