# SPDX-License-Identifier: Apache-2.0
"""The steps of a validation, for an answer that has no artifact."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from vllm.entrypoints.openai.validation.adapter import Rendered
from vllm.entrypoints.openai.validation.bare.differences import bare_differences
from vllm.entrypoints.openai.validation.bare.tokens import (
    Found,
    find_tokens,
    top_logprobs,
)
from vllm.entrypoints.openai.validation.inquiry import Inquiry
from vllm.entrypoints.openai.validation.measuring import measure_packed
from vllm.entrypoints.openai.validation.policies import with_noise_model
from vllm.v1.deterministic.params import BareQuery, draw_rule_of
from vllm.v1.sample.ops.stock_noise import noise_keys
from vllm_verify.choices import require_model
from vllm_verify.differences import Difference, Effect
from vllm_verify.evidence.bare import BareScores, Reported, report_bare, score_bare
from vllm_verify.policies.policy import BasePolicy, NoisePolicy
from vllm_verify.result import DistanceReport, ValidationResponse
from vllm_verify.scores.measurements import BareMeasurements, View
from vllm_verify.scores.views import as_any_engine_may, as_asked
from vllm_verify.verdicts import Finding, Reason
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.choices import Usage
from vllm_verify.wire.message import Message
from vllm_verify.wire.request import SAMPLING_FIELDS, Case

# A text may be tokenised in other ways than ours. Up to this share of its count is put
# down to that, and more to tokens that the answer hides.
_RETOKENISED_SHARE = 0.05
_RETOKENISED_TOKENS = 2
# Each such place can spoil the token before it too.
_POSITIONS_A_PLACE = 2
# A first token this far behind is what an answer has after a hidden `<think>`.
_HIDDEN_START_NATS = 5


class _Delivery(NamedTuple):
    message: Message
    finish_reason: str
    usage: Usage
    chunk_sizes: tuple[int, ...] | None
    claims_own_limit: bool


@dataclass
class BareInquiry(Inquiry[BareMeasurements, list[BareScores]]):
    answer: BareAnswer
    policy: NoisePolicy
    _found: Found = field(init=False)
    _listed: np.ndarray = field(init=False)
    _query: BareQuery = field(init=False)
    _reported: Reported = field(init=False)

    @classmethod
    async def open(
        cls,
        case: Case,
        answer: BareAnswer,
        rendered: Rendered,
        policy: BasePolicy,
        result: ValidationResponse,
    ) -> Self:
        own = await rendered.profile()
        differences = bare_differences(case.request, answer, rendered, own)
        rendered = replace(rendered, is_streamed=answer.chunk_sizes is not None)
        return cls(
            case, rendered, differences, result, answer, with_noise_model(policy)
        )

    def read_tokens(self) -> list[int]:
        found = self._found = find_tokens(self.answer, self.rendered, self.is_pinned)
        self.result.token_source = found.source
        self._listed, logprobs = top_logprobs(self.answer, found, self.rendered)
        tokens, prompt = np.array(found.tokens), self.rendered.prompt_token_ids
        self.check_vocabulary(np.maximum(tokens, self._listed.max(1, initial=0)))

        ids, at = np.unique(np.concatenate((prompt, tokens)), return_index=True)
        at -= len(prompt)
        is_seen = np.ones(len(tokens), dtype=bool)
        is_seen[at[at >= 0]] = False
        # A prompt's placeholders for media may lie outside the vocabulary.
        known = ids < self.rendered.engine.model_config.get_vocab_size()
        keys = noise_keys(self.case.request.seed, len(prompt), len(tokens))
        self._query = BareQuery(self._views(), keys, np.stack((ids[known], at[known])))
        places = 1 + (found.surplus or 0) if found.source == "text" else 0
        self._reported = Reported(logprobs, is_seen, _POSITIONS_A_PLACE * places)
        return found.tokens

    def check_delivery(self, tokens: list[int]) -> None:
        answer = self.answer
        extras = replace(answer.extras, token_ids=())
        extras = extras.held_to(self.case.request.roles, list)
        self.differences += (
            Difference(Reason.RESPONSE_REWRITTEN, doubt) for doubt in extras.doubts[:1]
        )
        self.result.unchecked = sorted(self._unchecked(extras.unchecked))
        if answer.usage is not None:
            self._check_usage(answer.usage, len(tokens))
        if self._found.source == "text":
            self._allow_for_text()
        else:
            self._bind_tokens(tokens)

    def end_without_distance(self) -> None:
        require_model()

    async def measure(
        self, rendered: Rendered, tokens: list[int], decode: bool
    ) -> BareMeasurements:
        query = self._query
        packed = await measure_packed(rendered, tokens, self._listed, decode, query)
        return BareMeasurements.unpack(packed, len(query.views))

    def score(self, measured: BareMeasurements) -> list[BareScores]:
        behind = measured.best[0, 0] - measured.token[0]
        if self._found.surplus and behind > _HIDDEN_START_NATS:
            self._hides("The answer's first tokens seem to be hidden.")
        return score_bare(measured, self._query.views, self._reported, self.policy)

    def report(
        self, scores: list[BareScores], texts: list[str] | None
    ) -> tuple[DistanceReport, Finding | None]:
        if self._query.views[0].is_seeded:
            unexplained = Finding(
                Reason.DRAW_DIFFERS,
                "Stock vLLM draws other tokens from this seed. The executor has "
                "another engine, speculation or other defaults, or cheats.",
            )
        else:
            unexplained = Finding(
                Reason.DEFAULTS_DIFFER,
                "These tokens are unlikely under this server's defaults and filters. "
                "The executor has others, or cheats.",
            )
        counts = self.evidence_counts
        return report_bare(scores, self.policy, counts, texts, unexplained)

    def _views(self) -> tuple[View, ...]:
        asked = as_asked(draw_rule_of(self.rendered.params), self.case.draw)
        # A profile does not say which of stock vLLM's two noises its servers have.
        is_other_noise = self.rendered.engine.model_config.use_fp64_gumbel
        if self.is_pinned and self._found.source != "text" and not is_other_noise:
            return (asked,)
        return asked, as_any_engine_may(self.case.request.sampling)

    def _unchecked(self, fields: frozenset[str]) -> set[str]:
        names, view, answer = set(fields), self._query.views[0], self.answer
        if self._listed.size:
            names.discard("choices.logprobs")
        if not answer.prompt_token_ids:
            names.add("request.prompt")
        if answer.has_artifact:
            names.add("choices.artifact")
        if not view.has_winner:
            # Any colder or narrower draw passes too.
            names.update(f"request.{name}" for name in ("seed", *SAMPLING_FIELDS))
        if self._found.source == "text":
            names.update(("choices.finish_reason", "choices.token_ids", "usage"))
        return names

    def _check_usage(self, usage: Usage, count: int) -> None:
        prompt, billed, total = usage
        limit = self.case.request.max_tokens
        is_odd = total != prompt + billed or billed > (limit or billed)
        if is_odd and self._found.source == "text" and not self.is_pinned:
            self._hides("`usage` seems to count reasoning that the answer hides.")
            return
        if total != prompt + billed:
            detail = "`usage.total_tokens` is not the sum."
        elif self._found.source == "text" or billed == count:
            detail = None
        elif billed == count - 1 and not self.is_pinned:
            detail = None  # Some engines do not bill the token that ends an answer.
        else:
            detail = f"`usage` claims {billed} completion tokens, and not {count}."
        if detail:
            self.fail(Finding(Reason.USAGE_MISMATCH, detail))
        elif limit is not None and billed > limit:
            detail = f"The answer has {billed} tokens, but `max_tokens` is {limit}."
            self.fail(Finding(Reason.FINISH_MISMATCH, detail))

    def _bind_tokens(self, tokens: list[int]) -> None:
        answer, count = self.answer, len(tokens)
        prompt = len(self.rendered.prompt_token_ids)
        usage = Usage(answer.usage.prompt_tokens if answer.usage else prompt, count, 0)
        sizes = answer.chunk_sizes if sum(answer.chunk_sizes or ()) == count else None
        delivery = answer.message, answer.finish_reason, usage, sizes
        self.bind(_Delivery(*delivery, claims_own_limit=not self.is_pinned), tokens)
        if self.is_pinned or not self.failures:
            return

        tokenizer = self.rendered.engine.renderer.get_tokenizer()
        has_added = not set(tokenizer.get_added_vocab().values()).isdisjoint(tokens)
        if has_added or count < (self.rendered.params.max_tokens or 0):
            detail = "But the executor may have other stop tokens, or not report them."
            self._excuse(Reason.SETUP_DIFFERS, detail, Effect.ENDING)
        has_gaps = answer.usage is None and self.rendered.is_streamed
        if has_gaps and any(effect & Effect.WORDING for _, effect in self.failures):
            detail = "But with no `usage`, the stream may have lost some of its ids."
            self._excuse(Reason.INCOMPLETE_STREAM, detail, Effect.ANYTHING)

    def _allow_for_text(self) -> None:
        """The tokens were made from the text, so there is nothing to bind."""
        surplus, answer = self._found.surplus, self.answer
        usual = _RETOKENISED_TOKENS + _RETOKENISED_SHARE * len(self._found.tokens)
        self.result.text_checked = not answer.message.tool_calls
        if answer.finish_reason == "abort":
            self.fail(Finding(Reason.INCOMPLETE_STREAM, "The executor aborted."))
        if surplus is None:
            detail = "But with no `usage`, the answer may hide some of its tokens."
            self._excuse(Reason.PARTIAL_EVIDENCE, detail, Effect.TOKENS)
        elif surplus > usual:
            self._hides(
                f"`usage` is {surplus} tokens from what the text explains, so the "
                "answer hides some, or was tokenised in another way."
            )
        if answer.message.tool_calls:
            self._hides("A tool call does not show the tokens that it was made from.")

    def _excuse(self, reason: Reason, detail: str, effect: Effect) -> None:
        self.differences.append(Difference(reason, detail, effect, False))

    def _hides(self, detail: str) -> None:
        advice = f"{detail} Ask for `return_token_ids`."
        self.differences.append(
            Difference(Reason.PARTIAL_EVIDENCE, advice, Effect.TOKENS)
        )
