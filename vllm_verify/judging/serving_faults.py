# SPDX-License-Identifier: Apache-2.0
"""The faults of serving that an answer shows with no scores."""

import re

from vllm_verify.display.text import counted
from vllm_verify.judging.call_faults import of_the_calls
from vllm_verify.judging.constraints import Constraints
from vllm_verify.result import Finding
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.request import Job
from vllm_verify.wire.routes import Route
from vllm_verify.wire.thinking import SPELLINGS_OFF, switch_in
from vllm_verify.wire.unknown_fields import unknown_in_request

# Engines count in slightly different ways, and some logs only estimate.
_SLACK_SHARE, _SLACK_TOKENS = 0.1, 2
_EMPTY_THOUGHT_TOKENS = 4
_SHORTEST_CONTEXT, _CONTEXT_UNITS = 512, (256, 1000)
_THOUGHT = re.compile(r"\s*<think>\s*[^\s<]")
# Another chat template may make a prompt this much shorter.
_FAR_TOKENS, _FAR_SHARE = 32, 0.25


def with_no_model(
    answer: BareAnswer, job: Job, constraints: Constraints
) -> list[Finding]:
    found = (
        _of_the_cap(answer, job),
        of_the_calls(answer, constraints),
        _of_the_thinking(answer, job),
    )
    return [finding for finding in found if finding]


def of_a_short_prompt(
    answer: BareAnswer, job: Job, expected: int | None, tokens_differ: bool = False
) -> Finding | None:
    """From the count, where no experiment can tell what is missing. Some engines leave
    out what they had cached, so it takes the tokens to show that it was dropped."""
    count = answer.usage.prompt_tokens if answer.usage else 0
    if not (
        expected and is_far_short(count and count + answer.cached_tokens, expected)
    ):
        return None
    detail = (
        f"It counted {count:,} prompt tokens, where there are at least {expected:,}"
    )
    if not tokens_differ:
        return Finding(kind="prompt_short", size=expected - count, detail=f"{detail}.")
    return Finding(
        kind="prompt_dropped",
        size=expected - count,
        detail=f"{detail}, and the answer does not fit the whole prompt.",
        cause="Its count says so, and those answers do not fit the whole prompt.",
        is_providers=not may_ask_for_it(job),
    )


def is_far_short(count: int, expected: int) -> bool:
    """A count of 0 stands for none."""
    return 0 < count <= expected - max(_FAR_TOKENS, _FAR_SHARE * expected)


def may_ask_for_it(job: Job) -> bool:
    """A field that we do not know may ask for a shorter prompt, or another draw."""
    unknown = set(unknown_in_request(job.sent)) - set(SPELLINGS_OFF)
    return bool(unknown or job.sent.get("truncate_prompt_tokens"))


def _of_the_thinking(answer: BareAnswer, job: Job) -> Finding | None:
    switch, (content, reasoning, _) = switch_in(job.sent), answer.message
    has_thought = reasoning.strip() or answer.reasoning_tokens > _EMPTY_THOUGHT_TOKENS
    if not switch or switch.is_on or not (has_thought or _THOUGHT.match(content)):
        return None
    cause = f"It reasons, though `{switch.field}` turns thinking off."
    size = answer.reasoning_tokens
    return Finding(kind="setting_ignored", size=size, detail=cause, cause=cause)


def _of_the_cap(answer: BareAnswer, job: Job) -> Finding | None:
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
