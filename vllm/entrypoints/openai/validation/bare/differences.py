# SPDX-License-Identifier: Apache-2.0
"""What may differ between the two parties, where no artifact says what does."""

from collections.abc import Iterator
from dataclasses import replace

from vllm.entrypoints.openai.validation.adapter import Rendered
from vllm.entrypoints.openai.validation.profile import Profile
from vllm_verify.differences import Difference, Effect
from vllm_verify.verdicts import Reason
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.request import SentRequest

# Engines differ in what these do, or ignore them.
_LOGIT_FIELDS = (
    *("structured_outputs", "logit_bias", "allowed_token_ids", "bad_words"),
    *("min_tokens", "ignore_eos"),
)


def bare_differences(
    request: SentRequest, answer: BareAnswer, rendered: Rendered, own: Profile
) -> list[Difference]:
    """The gravest first. Under a pin, only what the pin cannot fix excuses."""
    if request.profile not in (None, own.sha256):
        return [Difference(Reason.PROFILE_DIFFERS, own.not_pinned, Effect.ANYTHING)]
    other_prompt = list(_other_prompt(answer, rendered))
    found = list(_unstable_prompt(answer, rendered, own, bool(other_prompt)))
    if request.inference_id and answer.has_artifact:
        detail = "The answer has an artifact, so its `draw` is `contract`."
        found.append(Difference(Reason.DRAW_DIFFERS, detail, Effect.TOKENS, False))
    if request.profile:
        return found + [replace(d, can_change=Effect.NOTHING) for d in other_prompt]
    return [*other_prompt, *found, *_unknown_setup(answer, rendered)]


def _other_prompt(answer: BareAnswer, rendered: Rendered) -> Iterator[Difference]:
    ours = rendered.prompt_token_ids
    if answer.usage and answer.usage.prompt_tokens != len(ours):
        sign = f"has {answer.usage.prompt_tokens} tokens, and not {len(ours)}"
    elif any(ids != ours for ids in answer.prompt_token_ids):
        sign = "has other tokens"
    else:
        return
    yield Difference(
        Reason.PROMPT_DIFFERS,
        f"The executor's prompt {sign}: it answered another prompt, or has another "
        "tokenizer or chat template.",
        Effect.ANYTHING,
    )


def _unstable_prompt(
    answer: BareAnswer, rendered: Rendered, own: Profile, is_other: bool
) -> Iterator[Difference]:
    effect = Effect.ANYTHING if is_other else Effect.TOKENS
    if rendered.has_remote_media:
        detail = "The request links to media, which may have changed since."
        yield Difference(Reason.PROMPT_UNSTABLE, detail, effect, is_other)
    # Another date is often as long as today's.
    if own.reads_clock and (is_other or not answer.prompt_token_ids):
        detail = "The chat template reads the clock, so the prompts may differ."
        yield Difference(Reason.PROMPT_UNSTABLE, detail, effect, is_other)


def _unknown_setup(answer: BareAnswer, rendered: Rendered) -> Iterator[Difference]:
    def excuse(cause: str, effect: Effect) -> Difference:
        return Difference(Reason.SETUP_DIFFERS, f"But {cause}.", effect, False)

    if answer.usage is None and not answer.prompt_token_ids:
        detail = "But with no `usage`, nothing shows that the prompts are alike."
        yield Difference(Reason.PROMPT_DIFFERS, detail, Effect.TOKENS, False)
    if rendered.cuts_special_tokens and not answer.prompt_token_ids:
        # vLLM keeps them from 0.36 on. The prompt is as long either way.
        detail = "But the executor's truncation may have kept other tokens."
        yield Difference(Reason.PROMPT_DIFFERS, detail, Effect.TOKENS, False)
    params = rendered.resolved_params
    if rendered.uses_tools:
        cause = "the executor may have another tool parser, or a grammar for its calls"
        yield excuse(cause, Effect.DELIVERY | Effect.TOKENS)
    names = [name for name in _LOGIT_FIELDS if getattr(params, name)]
    if params.thinking_token_budget is not None:
        names.append("thinking_token_budget")
    if names:
        cause = f"the executor may treat `{names[0]}` in another way"
        yield excuse(cause, Effect.TOKENS | Effect.ENDING)
    cause = "the executor may have another reasoning parser"
    yield excuse(cause, Effect.OMISSION)
