# SPDX-License-Identifier: Apache-2.0
"""What may differ between the two prompts, where no artifact says what does."""

from collections.abc import Iterator
from dataclasses import replace

from vllm_verify.differences import Difference
from vllm_verify.references import Rendering
from vllm_verify.verdicts import Effect, Reason
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.request import Job
from vllm_verify.wire.unknown_fields import TEMPLATE_OPTIONS, unknown_in_request


def bare_differences(
    job: Job, answer: BareAnswer, rendering: Rendering
) -> list[Difference]:
    """The gravest first. Under a pin, only what the pin cannot fix excuses."""
    request = job.request
    if request.profile not in (None, rendering.profile):
        detail = (
            f"This server's profile is {rendering.profile}, and not the pinned one."
        )
        if rendering.profile is None:
            detail = "Only a validator that runs the fork can hold an answer to a pin."
        return [Difference(Reason.PROFILE_DIFFERS, detail, Effect.ANYTHING)]
    other_prompt = list(_other_prompt(answer, rendering, bool(request.profile)))
    found = list(_unstable_prompt(answer, rendering, bool(other_prompt)))
    if request.inference_id and answer.has_artifact:
        detail = "The answer has an artifact, so its `draw` is `contract`."
        found.append(Difference(Reason.DRAW_DIFFERS, detail, Effect.TOKENS, False))
    if request.profile:
        return found + [replace(d, can_change=Effect.NOTHING) for d in other_prompt]
    if rendering.model_names and not (request.model or job.model):  # noqa: SIM102
        if answer.extras.models.difference(rendering.model_names):
            detail = "But the request names no `model`, and the answer another one."
            found.append(Difference(Reason.MODEL_DIFFERS, detail, Effect.TOKENS, False))
    if not answer.prompt_token_ids:
        found += _unseen_prompt(job, answer, rendering)
    found = other_prompt + found
    if names := unfollowed_fields(job, answer):
        detail = (
            f"The request has `{'`, `'.join(names)}`, which the executor may have "
            "taken otherwise than the reference."
        )
        # Each of the other differences names them too, since they may be its cause.
        found = [replace(each, detail=f"{each.detail} {detail}") for each in found]
        found.append(Difference(Reason.PROMPT_DIFFERS, detail, Effect.TOKENS, False))
    return found


def unfollowed_fields(job: Job, answer: BareAnswer) -> list[str]:
    """With any of these, the tokens are still measured, but they convict nobody."""
    # Under a pin, and in a recorded replay, one engine has read both requests.
    if job.is_pinned or job.reference is not None:
        return []
    options = () if answer.prompt_token_ids else TEMPLATE_OPTIONS
    return unknown_in_request(job.sent) + [n for n in options if job.sent.get(n)]


def _other_prompt(
    answer: BareAnswer, rendering: Rendering, is_pinned: bool
) -> Iterator[Difference]:
    ours, length = rendering.prompt, rendering.prompt_length
    has_ids = ours is not None and bool(answer.prompt_token_ids)
    billed = answer.usage.prompt_tokens if answer.usage else length
    if has_ids and any(ids != ours for ids in answer.prompt_token_ids):
        sign = "has other tokens"
    elif billed is None or length in (None, billed) or (has_ids and not is_pinned):
        return
    elif billed < length and not is_pinned:
        # Some engines leave out what they had cached, so this withholds nothing.
        detail = f"But the executor's prompt has {billed} tokens, and not {length}."
        yield Difference(Reason.PROMPT_DIFFERS, detail, Effect.TOKENS, False)
        return
    else:
        sign = f"has {billed} tokens, and not {length}"
    yield Difference(
        Reason.PROMPT_DIFFERS,
        f"The executor's prompt {sign}: it answered another prompt, or has another "
        "tokenizer or chat template.",
        Effect.ANYTHING,
    )


def _unstable_prompt(
    answer: BareAnswer, rendering: Rendering, is_other: bool
) -> Iterator[Difference]:
    effect = Effect.ANYTHING if is_other else Effect.TOKENS
    if rendering.has_remote_media:
        detail = "The request links to media, which may have changed since."
        yield Difference(Reason.PROMPT_UNSTABLE, detail, effect, is_other)
    # Another date is often as long as today's.
    if rendering.reads_clock and (is_other or not answer.prompt_token_ids):
        detail = "The chat template reads the clock, so the prompts may differ."
        yield Difference(Reason.PROMPT_UNSTABLE, detail, effect, is_other)


def _unseen_prompt(
    job: Job, answer: BareAnswer, rendering: Rendering
) -> Iterator[Difference]:
    if answer.usage is None and job.sampler is None:
        detail = "But with no `usage`, nothing shows that the prompts are alike."
        yield Difference(Reason.PROMPT_DIFFERS, detail, Effect.TOKENS, False)
    if rendering.cuts_special_tokens:
        # vLLM keeps them from 0.36 on. The prompt is as long either way.
        detail = "But the executor's truncation may have kept other tokens."
        yield Difference(Reason.PROMPT_DIFFERS, detail, Effect.TOKENS, False)
