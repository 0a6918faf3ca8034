# SPDX-License-Identifier: Apache-2.0
"""The steps of a validation, against a reference that has only its own greedy answer.

It measures the error, and never convicts: with no tokenizer and no template, too little
shows that the two sides had the same prompt.
"""

from typing import NoReturn

import numpy as np

from vllm_verify.differences import excuse_for, raise_gravest
from vllm_verify.display.text import counted
from vllm_verify.evidence import error_sizes
from vllm_verify.judging.delivery import DeliveryCheck
from vllm_verify.judging.grammars import surely_allowed
from vllm_verify.judging.hypotheses import OFF, may_have_penalties
from vllm_verify.judging.serving_faults import of_a_short_prompt, with_no_model
from vllm_verify.judging.tokens import AnswerTokens
from vllm_verify.judging.validation import Validation
from vllm_verify.policies.built_in import BUILT_IN
from vllm_verify.references.chat import GreedyRendering, alignment
from vllm_verify.references.chat.alignment import Step
from vllm_verify.references.chat.greedy_answer import (
    GreedyAnswer,
    hides_reasoning,
    lists_of,
    parts_of,
)
from vllm_verify.references.chat.requests import prompt_text, question_of
from vllm_verify.result import (
    DistanceReport,
    ErrorSource,
    Fit,
    GreedyComparison,
    Likelihoods,
    PositionScores,
    Resemblance,
)
from vllm_verify.scores.gaps import greedy_gap
from vllm_verify.verdicts import CheckFailed, Draw, Effect, Reason, Verdict
from vllm_verify.wire.canonical import hash_value
from vllm_verify.wire.logprobs import MAX_TOP_LOGPROBS

NO_LINEUP = "A reference that only chats cannot be set beside a suspect."
# They name tokens by their ids, or act on tokens that no text shows.
_UNFOLLOWED = {"logit_bias", "allowed_token_ids", "bad_words", "ignore_eos"}
_CHARACTERS_A_TOKEN = 4
# Honest noise hardly ever picks a token that is this far behind.
_OTHER_PROMPT_NATS = 3
_PADDING = [("", 0.0)] * MAX_TOP_LOGPROBS


class GreedyValidation(Validation):
    rendering: GreedyRendering

    async def run(self) -> None:
        """Fills in the result, and returns only if the answer is honest."""
        job, result, own = self.job, self.result, self.rendering.answer
        names = (each.name for each in self.suspects)
        result.lineup = [Resemblance(name=name, problem=NO_LINEUP) for name in names]
        result.draw, result.token_source = Draw.ANY, "text"
        result.greedy = GreedyComparison(baseline=self.rendering.baseline)
        if job.records:
            self.start_recording()["greedy"] = self.rendering.as_json()
        if own is None:
            self._pass_over(self._why_no_answer())
        asked = self.constraints.model_dump(include=_UNFOLLOWED, exclude_defaults=True)
        if asked:
            self._pass_over(f"Text does not show what `{min(asked)}` has changed.")
        await self._compare(own)
        raise_gravest(self.failures, self.differences)

    def _why_no_answer(self) -> str:
        if self.rendering.baseline:
            return "The baseline has no greedy answer to this request."
        return "The reference only chats, so it can check only chats at temperature 0."

    def _pass_over(self, detail: str) -> NoReturn:
        """Its tokens still count towards how much of the traffic its model has."""
        tokens = len("".join(parts_of(self.answer.message))) // _CHARACTERS_A_TOKEN
        self.result.distance = self._report(Fit(tokens=tokens + 1))
        raise CheckFailed(Reason.NOT_COMPARED, detail)

    async def _compare(self, own: GreedyAnswer) -> None:
        answer, result = self.answer, self.result
        reasoning, content = parts_of(answer.message)
        steps = alignment.follow(own, reasoning, content)
        is_same = (own.reasoning + own.content).startswith(reasoning + content)
        await self._check_delivery(own, len(steps))
        if own.hides_reasoning or hides_reasoning(answer):
            self.hides("Reasoning is hidden, and what follows it depends on it.")
        elif bool(own.reasoning) != bool(reasoning):
            self.hides("Only one of the two answers shows reasoning.")
        withheld = [each for each in self.differences if each.withholds_honest]
        report = result.distance = self._measured(own, steps)
        if excuse_for(Effect.TOKENS, withheld):
            report.fit = None
        self.note(*with_no_model(answer, self.job, self.constraints))
        if not self.constraints.uses_tools:  # Engines write those in their own ways.
            differs = bool(steps) and _is_beyond_noise(own, steps[-1])
            self.note(of_a_short_prompt(answer, self.job, own.prompt_tokens, differs))
        result.text_checked = is_same and not answer.message.tool_calls
        if not steps or not result.text_checked:
            self.unchecked("choices.message")
            self.fail(Reason.NOT_COMPARED, self._how_far(own, steps))
        report.verdict = Verdict.INCONCLUSIVE if self.failures else Verdict.HONEST

    async def _check_delivery(self, own: GreedyAnswer, count: int) -> None:
        """Only of the very same text is it known how many tokens it has."""
        usage, surplus = self.answer.usage, 0
        is_equal = parts_of(self.answer.message) == (own.reasoning, own.content)
        if usage and own.completion_tokens and is_equal:
            surplus = max(usage.completion_tokens - own.completion_tokens - 1, 0)
        found = AnswerTokens([0] * count, "text", surplus)
        await DeliveryCheck(self, found).run()

    def _measured(self, own: GreedyAnswer, steps: list[Step]) -> DistanceReport:
        job, texts = self.job, [step.token for step in steps]
        question = question_of(job.sent, job.route)
        # Or a cheat would stop short of each call that is close for its own model.
        all_steps = alignment.to_its_end(own, steps, job.request.max_tokens or np.inf)
        scores, is_token = alignment.choices(own, all_steps)
        is_seen = alignment.have_come_before(own, all_steps, prompt_text(question))
        scores[self._is_exempt(own, all_steps, is_seen)] = -np.inf
        strictly = error_sizes.packed(error_sizes.of_choices(scores, is_token)).of_sizes
        scores = alignment.among_their_kind(scores, is_token, is_seen)[: len(steps)]
        greedy = error_sizes.of_choices(scores, is_token[: len(steps)])
        errors: dict[ErrorSource, Likelihoods]
        errors = {"greedy": error_sizes.packed(greedy, strictly=strictly)}
        reported = lists_of(self.answer.logprobs)
        gaps = alignment.errors_of_lists(own, steps, scores, reported)
        if not np.isnan(gaps).all():
            errors["logprobs"] = error_sizes.packed(error_sizes.of_reported(gaps))
        expected = [own.tokens[step.position] for step in steps]
        fit = Fit(
            tokens=len(steps),
            errors=errors,
            key=hash_value([job.request.model, question])[:32],
            greedy_matches=sum(map(str.__eq__, texts, expected)),
        )
        report = self._report(fit)
        if job.per_position:
            behind = np.array([_nats_behind(own, step) for step in steps], float)
            report.positions = PositionScores(
                text=texts,
                draw_gap=greedy_gap(behind).tolist(),
                least_error=behind.tolist(),
                expected=[
                    a if a != b else None for a, b in zip(expected, texts, strict=True)
                ],
            )
        return report

    def _is_exempt(
        self, own: GreedyAnswer, steps: list[Step], is_seen: np.ndarray
    ) -> np.ndarray:
        """[step, width] The entries that a setting of the request may have moved."""
        is_exempt = is_seen & may_have_penalties({**OFF, **self.job.request.sampling})
        if steps and (grammar := self.constraints.structured_outputs):
            lists = (own.top_logprobs[step.position] + _PADDING for step in steps)
            rivals = [[text for text, _ in x[:MAX_TOP_LOGPROBS]] for x in lists]
            texts = [step.token for step in steps]
            is_exempt |= ~surely_allowed(grammar, texts, rivals)[:, 1:]
        return is_exempt

    def _report(self, fit: Fit) -> DistanceReport:
        if self.policy.name not in BUILT_IN:  # Those say only what is fraud.
            fit.granted_nats = self.policy.noise.rms
        fit.reference_nats = self.rendering.own_nats
        return DistanceReport(log10_evidence=0, policy=self.policy.name, fit=fit)

    def _how_far(self, own: GreedyAnswer, steps: list[Step]) -> str:
        if steps and (ours := own.tokens[steps[-1].position]) != steps[-1].token:
            return (
                f"Its token {len(steps)} is {steps[-1].token!r}, and the reference's "
                f"is {ours!r}. What follows cannot be compared."
            )
        return f"Only its first {counted(len(steps), 'token')} could be compared."


def _is_beyond_noise(own: GreedyAnswer, step: Step) -> bool:
    behind = _nats_behind(own, step)
    is_unlisted = behind > 0 and step.token not in dict(own.top_logprobs[step.position])
    return is_unlisted or behind > _OTHER_PROMPT_NATS


def _nats_behind(own: GreedyAnswer, step: Step) -> float:
    entries = own.top_logprobs[step.position]
    if step.token == own.tokens[step.position] or not entries:
        return 0
    return entries[0][1] - dict(entries).get(step.token, entries[-1][1])
