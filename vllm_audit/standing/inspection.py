# SPDX-License-Identifier: Apache-2.0
"""Looks at every answer, picked or not, for the faults that need no reference."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.answers.bulk import without_logprobs
from vllm_audit.standing.serving_findings import Seen
from vllm_verify.choices import jobs_of
from vllm_verify.judging.constraints import Constraints
from vllm_verify.judging.serving_faults import (
    is_far_short,
    of_a_short_prompt,
    with_no_model,
)
from vllm_verify.result import Finding
from vllm_verify.verdicts import BadRequest, CheckFailed
from vllm_verify.wire.bare import read_bare_answer
from vllm_verify.wire.conversation import as_conversation
from vllm_verify.wire.request import read_job
from vllm_verify.wire.thinking import switch_in

# It rules no fault out.
UNKNOWN_BILL = 1, 0
_MAY_BE_CUT = re.compile(r'reason"\s*:\s*"(?i:\w*(?:length|max|limit|window|truncat))')
_MAY_REASON = re.compile(r'"(?:reasoning\w*|thinking)"\s*:\s*(?:"[^"]|[1-9])|think>')


def inspect(answer: AuditedAnswer, billed: Sequence[int] = UNKNOWN_BILL) -> list[Seen]:
    """For each choice. Most answers plainly have no fault, and are not read. `billed`
    has the tokens of the prompt and of the answer."""
    request, text = answer.request, answer.response
    sound: dict[str, Finding | None] = dict.fromkeys(("output_cap", "prompt_short"))
    words = _words_in_prompt(answer)
    if (switch := switch_in(request)) and not switch.is_on:
        sound["setting_ignored"] = None
    if isinstance(text, str) and not request.get("tools"):
        is_full = billed[1] in map(request.get, answer.route.limit_fields)
        may_be_capped = not is_full and _MAY_BE_CUT.search(text)
        may_reason = "setting_ignored" in sound and _MAY_REASON.search(text)
        if not (may_be_capped or may_reason or is_far_short(billed[0], words)):
            return [sound]
    if billed[1]:  # Otherwise only its logprobs may tell its length.
        answer = replace(answer, response=without_logprobs(text))
    with suppress(BadRequest, CheckFailed):  # The validator reports those.
        return [sound | seen for seen in _read(answer, words)]
    return []


def _words_in_prompt(answer: AuditedAnswer) -> int:
    """No tokenizer makes fewer tokens. A template may drop part of earlier answers."""
    turns = as_conversation(answer.request, {}, answer.route).request["messages"]
    contents = [
        turn.get("content") for turn in turns if turn.get("role") != "assistant"
    ]
    parts = (p for own in contents for p in (own if isinstance(own, list) else [own]))
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return sum(len(text.split()) for text in texts if isinstance(text, str))


def _read(sample: AuditedAnswer, words: int) -> Iterator[dict[str, Finding | None]]:
    body = {"request": sample.request, "response": sample.response, "draw": "any"}
    job = read_job(body, sample.route)
    constraints = Constraints.of(job.sent, job.route)
    for choice in jobs_of(job):
        answer = read_bare_answer(choice.response)
        found = with_no_model(answer, choice, constraints)
        found += filter(None, [of_a_short_prompt(answer, choice, words)])
        calls = {"tool_calls": None} if answer.message.tool_calls else {}
        yield calls | {finding.kind: finding for finding in found}
