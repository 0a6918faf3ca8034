# SPDX-License-Identifier: Apache-2.0
"""A provider may have taken a field of the request otherwise than the reference did.
Then its tokens are still measured, but they convict nobody."""

from dataclasses import replace

from vllm_verify.differences import Difference
from vllm_verify.verdicts import Effect, Reason
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.request import Job
from vllm_verify.wire.unknown_fields import TEMPLATE_OPTIONS, unknown_in_request


def unfollowed_fields(job: Job, answer: BareAnswer) -> list[str]:
    # Under a pin, and in a recorded replay, one engine has read both requests.
    if job.is_pinned or job.reference is not None:
        return []
    options = () if answer.prompt_token_ids else TEMPLATE_OPTIONS
    return unknown_in_request(job.sent) + [n for n in options if job.sent.get(n)]


def with_unfollowed_fields(
    job: Job, answer: BareAnswer, differences: list[Difference]
) -> list[Difference]:
    """Each of the other differences names them too, since they may be its cause."""
    if not (names := unfollowed_fields(job, answer)):
        return differences
    detail = (
        f"The request has `{'`, `'.join(names)}`, which the executor may have taken "
        "otherwise than the reference."
    )
    return [
        *(replace(each, detail=f"{each.detail} {detail}") for each in differences),
        Difference(Reason.PROMPT_DIFFERS, detail, Effect.TOKENS, False),
    ]
