# SPDX-License-Identifier: Apache-2.0
"""Finds an answer that was cut before the request's limit. It needs no model."""

from vllm_verify.display.text import counted
from vllm_verify.result import Finding
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.request import Job
from vllm_verify.wire.routes import Route

# Engines count in slightly different ways, and some logs only estimate.
_SLACK_SHARE, _SLACK_TOKENS = 0.1, 2
_SHORTEST_CONTEXT, _CONTEXT_UNITS = 512, (256, 1000)


def of_the_cap(answer: BareAnswer, job: Job) -> Finding | None:
    limit, usage = job.request.max_tokens, answer.usage
    count = len(answer.token_ids or answer.logprobs.tokens)
    if usage:  # Some leave the reasoning out of `completion_tokens`.
        count = max(usage.completion_tokens, usage.total_tokens - usage.prompt_tokens)
    if not (answer.is_cut and count) or (usage and _is_context(usage.total_tokens)):
        return None
    if limit is None and job.route is Route.COMPLETIONS:  # Its default is 16.
        return None
    if limit and count >= (1 - _SLACK_SHARE) * limit - _SLACK_TOKENS:
        return None
    where = "though the request allows more" if limit else "where no limit is set"
    cause = f"{counted(count, 'token')}, {where}"
    return Finding(
        kind="output_cap",
        size=count,
        detail=f"It was cut at {cause}.",
        cause=cause,
        is_providers=limit is not None,
    )


def _is_context(total: int) -> bool:
    """The model's context is not known here, but it is a round number."""
    is_round = any((total + 1) % unit <= _SLACK_TOKENS for unit in _CONTEXT_UNITS)
    return is_round and total + 1 >= _SHORTEST_CONTEXT
