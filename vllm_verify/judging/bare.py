# SPDX-License-Identifier: Apache-2.0
"""The steps of a validation, for an answer that has no artifact."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vllm_verify.choices import require_model
from vllm_verify.differences import (
    Difference,
    Effect,
    FailedCheck,
    check_vocabulary,
    excuse_for,
    raise_gravest,
    raise_if_fraud,
)
from vllm_verify.judging import delivery
from vllm_verify.judging.accounts import Accounts
from vllm_verify.judging.asks import Asks
from vllm_verify.judging.freedom import Freedom
from vllm_verify.judging.prompts import bare_differences
from vllm_verify.judging.tokens import CUT_SHORT, Found, find_tokens, top_logprobs
from vllm_verify.judging.weighing import Weighing
from vllm_verify.policies.built_in import with_noise_model
from vllm_verify.policies.policy import BasePolicy
from vllm_verify.references import Delivery, Rendering
from vllm_verify.result import ValidationResponse
from vllm_verify.scores.lists import Lists
from vllm_verify.verdicts import Draw, Fault, Finding, Reason
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.choices import Usage
from vllm_verify.wire.request import DISTANCE, SAMPLING_FIELDS, Case

# A text may be tokenised in other ways than ours. Up to this share of its count is put
# down to that, and more to tokens that the answer hides.
_RETOKENISED_SHARE = 0.05
_RETOKENISED_TOKENS = 2
# Each such place can spoil the token before it too.
_POSITIONS_A_PLACE = 2
# A first token this far behind is what an answer has after a hidden `<think>`.
_HIDDEN_START_NATS = 5
_WORDING = Reason.TEXT_MISMATCH, Reason.TEXT_AMBIGUOUS, Reason.VALIDATOR_ERROR


@dataclass
class BareInquiry:
    case: Case
    answer: BareAnswer
    asks: Asks
    rendering: Rendering
    policy: BasePolicy
    result: ValidationResponse
    off_loop: Callable[..., Awaitable[Any]] = asyncio.to_thread
    _differences: list[Difference] = field(default_factory=list, init=False)
    _failures: list[FailedCheck] = field(default_factory=list, init=False)
    _found: Found = field(init=False)

    async def run(self) -> None:
        """Fills in the result, and returns only if the answer is honest."""
        self._differences = bare_differences(self.case, self.answer, self.rendering)
        try:
            await self._check_tokens()
        except Finding as finding:
            if finding.fault is Fault.VALIDATOR and not self._is_pinned:
                raise  # Or what is wrong with the bill would stand for a verdict.
            self._failures.append(FailedCheck.of(finding))
        raise_gravest(self._failures, self._differences)

    @property
    def _is_pinned(self) -> bool:
        return self.case.request.profile is not None

    async def _check_tokens(self) -> None:
        answer, rendering = self.answer, self.rendering
        found = await find_tokens(answer, rendering, self.asks, self._is_pinned)
        self._found, self.result.token_source = found, found.source
        check_vocabulary(np.array(found.tokens), rendering.vocab_size)
        await self._check_delivery()
        raise_if_fraud(self._failures, self._differences)
        if DISTANCE not in self.case.stages:
            require_model()
        self._check_room()
        listed, _ = await top_logprobs(answer, found, rendering.vocabulary)
        check_vocabulary(listed.max(1, initial=0), rendering.vocab_size)
        await self._judge(await rendering.score(found.tokens, listed))

    async def _judge(self, lists: Lists) -> None:
        case, rendering, found = self.case, self.rendering, self._found
        scored, vocabulary = found.tokens[: len(lists)], rendering.vocabulary
        tokens = np.array(scored)
        # A reference may have learned the texts of its lists only now.
        ids, reported = await top_logprobs(self.answer, found, vocabulary)
        ids, reported = ids[: len(lists)], reported[: len(lists)]
        self._allow_for_unscored(len(lists))
        freedom = await Freedom.of(
            self.asks, rendering, np.column_stack((tokens, lists.ids))
        )
        self._allow_for_hidden_start(lists)
        places = 1 + abs(found.surplus or 0) if found.source == "text" else 0
        accounts = Accounts(
            *(case.request, rendering, tokens, lists, freedom),
            with_noise_model(self.policy),
            _POSITIONS_A_PLACE * places,
        )
        texts = None
        if case.per_position:
            texts = (
                await vocabulary.texts(scored)
                if vocabulary
                else [f"[{t}]" for t in scored]
            )
        may_end = self.answer.finish_reason not in CUT_SHORT and not self.asks.stop
        may_end &= len(found.tokens) == len(tokens) != case.request.max_tokens
        has_ended = may_end and found.tokens[-1] not in rendering.end_ids
        weighing = Weighing(
            case, accounts, ids, reported, self._is_promised(lists), has_ended
        )
        counts = excuse_for(Effect.TOKENS, self._differences) is None
        if finding := await self.off_loop(weighing.weigh, self.result, counts, texts):
            self._failures.insert(0, FailedCheck.of(finding))
        self._list_unjudged(accounts)
        has_other_context = excuse_for(
            Effect.TOKENS, [d for d in self._differences if d.withholds_honest]
        )
        if self.result.distance and has_other_context:
            self.result.distance.fit = None

    def _is_promised(self, lists: Lists) -> bool:
        rendering, stated = self.rendering, self.case.request.sampling
        knows_temperature = lists.is_shaped or "temperature" in {
            *stated,
            *rendering.defaults,
        }
        is_named = self.case.sampler is not None and knows_temperature
        is_kept = is_named or (self._is_pinned and rendering.keeps_pins)
        return is_kept and self._found.source != "text"

    async def _check_delivery(self) -> None:
        answer, found = self.answer, self._found
        extras = replace(answer.extras, token_ids=())
        extras = extras.held_to(self.case.request.roles, list)
        for doubt in extras.doubts[:1]:
            self._differences.append(Difference(Reason.RESPONSE_REWRITTEN, doubt))
        self.result.unchecked = sorted(extras.unchecked)
        self._unchecked(
            not answer.prompt_token_ids or not self.rendering.prompt, "request.prompt"
        )
        self._unchecked(answer.has_artifact, "choices.artifact")
        if answer.finish_reason == "abort":
            fault = Fault.EXECUTOR if self._is_pinned else None
            self._fail(Reason.INCOMPLETE_STREAM, "The executor aborted.", fault)
        if found.source == "text":
            self._allow_for_text()
        if self._is_pinned:
            self._check_usage()
            if found.source != "text":
                self._failures += (failures := await self._failed_bindings() or [])
                self.result.text_checked = not failures
        else:
            await self._note_discrepancies()

    async def _failed_bindings(self) -> list[FailedCheck] | None:
        answer, count = self.answer, len(self._found.tokens)
        prompt = self.rendering.prompt_length or 0
        usage = Usage(answer.usage.prompt_tokens if answer.usage else prompt, count, 0)
        sizes = answer.chunk_sizes if sum(answer.chunk_sizes or ()) == count else None
        delivered = Delivery(
            answer.message, answer.finish_reason, usage, sizes, not self._is_pinned
        )
        return await self.rendering.failed_bindings(delivered, self._found.tokens)

    def _check_usage(self) -> None:
        """Under a pin, the executor counts as this server does."""
        if self.answer.usage is None:
            return
        prompt, billed, total = self.answer.usage
        count, limit = len(self._found.tokens), self.case.request.max_tokens
        if total != prompt + billed:
            self._fail(Reason.USAGE_MISMATCH, "`usage.total_tokens` is not the sum.")
        elif self._found.source != "text" and billed != count:
            detail = f"`usage` claims {billed} completion tokens, and not {count}."
            self._fail(Reason.USAGE_MISMATCH, detail)
        elif limit is not None and billed > limit:
            detail = f"The answer has {billed} tokens, but `max_tokens` is {limit}."
            self._fail(Reason.FINISH_MISMATCH, detail)

    async def _note_discrepancies(self) -> None:
        answer, found, rendering = self.answer, self._found, self.rendering
        limit, noted = self.case.request.max_tokens, self.result.findings
        noted += delivery.of_the_bill(answer, found, rendering, limit)
        if found.source != "text":
            noted += delivery.of_the_ending(answer, found.tokens, rendering, self.asks)
            await self._check_wording()
        for each in noted:
            if each.kind in ("wording", "ending", "finish_reason"):
                self._fail(Reason.TEXT_DIFFERS, each.detail)
            elif each.kind == "billing" and each.size > self._usual_surplus:
                if found.source != "text":
                    self._fail(Reason.BILL_DIFFERS, each.detail)
                    self._excuse(Reason.BILL_DIFFERS, "It may hide some of its tokens.")
            elif each.kind == "total" and found.source == "text":
                self._hides("`usage` seems to count reasoning that the answer hides.")
            elif each.kind == "prompt" and each.size > 1 and answer.prompt_token_ids:
                self._fail(Reason.BILL_DIFFERS, each.detail)

    async def _check_wording(self) -> None:
        answer, rendering, tokens = self.answer, self.rendering, self._found.tokens
        failures = await self._failed_bindings()
        # The text is not retold past an end token.
        if failures is not None and not any(
            finding.reason in _WORDING or "goes on" in finding.detail
            for finding, _ in failures
        ):
            self.result.text_checked = answer.finish_reason != "abort"
            return
        if rendering.vocabulary is None:
            self._unchecked(True, "choices.message")
            return
        ends = {*rendering.end_ids, *self.asks.stop_token_ids}
        spelt = await rendering.vocabulary.decode([t for t in tokens if t not in ends])
        message = answer.message._replace(
            content=answer.message.content.removeprefix(rendering.echo)
        )
        differing = list(delivery.of_the_wording(message, spelt, self.asks))
        self.result.findings += differing
        self.result.text_checked = not differing and not message.tool_calls
        self._unchecked(bool(message.tool_calls), "choices.message.tool_calls")
        if differing and answer.usage is None and answer.chunk_sizes is not None:
            detail = "But with no `usage`, the stream may have lost some of its ids."
            self._excuse(Reason.INCOMPLETE_STREAM, detail)

    @property
    def _usual_surplus(self) -> float:
        if self._found.source != "text":
            return 1
        return _RETOKENISED_TOKENS + _RETOKENISED_SHARE * len(self._found.tokens)

    def _allow_for_text(self) -> None:
        """The tokens were made from the text, so there is nothing to bind."""
        surplus, message = self._found.surplus, self.answer.message
        self.result.text_checked = not message.tool_calls
        self._unchecked(True, "choices.finish_reason", "choices.token_ids", "usage")
        if surplus is None:
            detail = "But with no `usage`, the answer may hide some of its tokens."
            self._excuse(Reason.PARTIAL_EVIDENCE, detail)
        elif abs(surplus) > self._usual_surplus:
            self._hides(
                f"`usage` is {abs(surplus)} tokens from what the text explains, so the "
                "answer hides some, or was tokenised in another way."
            )
        if message.tool_calls:
            self._hides("A tool call does not show the tokens that it was made from.")

    def _allow_for_unscored(self, scored: int) -> None:
        count = len(self._found.tokens)
        detail = f"The reference can score only {scored} of its {count} tokens."
        if not scored:
            raise Finding(Reason.PARTIAL_EVIDENCE, detail)
        self._unchecked(scored < count, "choices.token_ids")
        if 2 * scored < count:
            self._fail(Reason.PARTIAL_EVIDENCE, detail)

    def _allow_for_hidden_start(self, lists: Lists) -> None:
        noted = self.result.findings
        is_billed = self._found.surplus or any(f.kind == "total" for f in noted)
        is_hidden = lists.logprobs[0, 0] - lists.token_at_most()[0] > _HIDDEN_START_NATS
        if is_billed and is_hidden:
            self._hides("The answer's first tokens seem to be hidden.")
        if (
            is_hidden
            or self.answer.message.tool_calls
            or not self.asks.include_reasoning
        ):
            for each in noted:
                if each.kind == "billing" and self._found.source == "text":
                    each.kind = "hidden"

    def _check_room(self) -> None:
        rendering, count = self.rendering, len(self._found.tokens)
        if (rendering.prompt_length or 0) + count > (rendering.context or np.inf):
            # A profile fixes the context, so the executor's was no longer.
            is_proved = self._is_pinned and self._found.source != "text"
            raise Finding(
                Reason.FINISH_MISMATCH if is_proved else Reason.LIMIT_EXCEEDED,
                f"The prompt and answer are longer than this server's "
                f"{rendering.context} tokens.",
            )

    def _list_unjudged(self, accounts: Accounts) -> None:
        result = self.result
        if result.distance and result.distance.mae is not None:
            result.unchecked = [n for n in result.unchecked if n != "choices.logprobs"]
        if result.draw is Draw.ANY and accounts.temperature:
            # Any colder or narrower draw passes too.
            self._unchecked(True, *(f"request.{n}" for n in ("seed", *SAMPLING_FIELDS)))
        elif accounts.asked.filters is None and accounts.temperature:
            self._unchecked(True, "request.top_k", "request.top_p", "request.min_p")
        if not accounts.lists.is_shaped:
            self._unchecked(True, *(f"request.{n}" for n in accounts.freedom.causes))
            is_off = accounts.sampling["repetition_penalty"] == 1
            self._unchecked(not is_off, "request.repetition_penalty")

    def _unchecked(self, is_so: bool, *names: str) -> None:
        if is_so:
            self.result.unchecked = sorted({*self.result.unchecked, *names})

    def _fail(self, reason: Reason, detail: str, fault: Fault | None = None) -> None:
        self._failures.append(FailedCheck.of(Finding(reason, detail, fault)))

    def _excuse(self, reason: Reason, detail: str) -> None:
        self._differences.append(Difference(reason, detail, Effect.TOKENS, False))

    def _hides(self, detail: str) -> None:
        advice = f"{detail} Ask for `return_token_ids`."
        self._differences.append(
            Difference(Reason.PARTIAL_EVIDENCE, advice, Effect.TOKENS)
        )
