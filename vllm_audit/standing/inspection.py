# SPDX-License-Identifier: Apache-2.0
"""Looks at every answer, picked or not, for the faults that need no reference."""

import re
from collections.abc import Iterator
from contextlib import suppress

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.standing.serving_findings import Seen
from vllm_verify.choices import jobs_of
from vllm_verify.judging.constraints import Constraints
from vllm_verify.judging.findings import with_no_model
from vllm_verify.result import Finding
from vllm_verify.verdicts import BadRequest, CheckFailed
from vllm_verify.wire.bare import read_bare_answer
from vllm_verify.wire.request import read_job
from vllm_verify.wire.thinking import switch_in

_MAY_BE_CUT = re.compile(r'reason"\s*:\s*"(?i:\w*(?:length|max|limit|window|truncat))')
_MAY_REASON = re.compile(r'"(?:reasoning\w*|thinking)"\s*:\s*(?:"[^"]|[1-9])|think>')


def inspect(answer: AuditedAnswer, output_tokens: int = 0) -> list[Seen]:
    """For each choice. Most answers plainly have no fault, and are not read."""
    request, text = answer.request, answer.response
    sound: dict[str, Finding | None] = {"output_cap": None}
    if (switch := switch_in(request)) and not switch.is_on:
        sound["setting_ignored"] = None
    if isinstance(text, str) and not request.get("tools"):
        is_full = output_tokens in map(request.get, answer.route.limit_fields)
        may_be_capped = not is_full and _MAY_BE_CUT.search(text)
        may_reason = "setting_ignored" in sound and _MAY_REASON.search(text)
        if not (may_be_capped or may_reason):
            return [sound]
    with suppress(BadRequest, CheckFailed):  # The validator reports those.
        return [sound | seen for seen in _read(answer)]
    return []


def _read(sample: AuditedAnswer) -> Iterator[dict[str, Finding | None]]:
    body = {"request": sample.request, "response": sample.response, "draw": "any"}
    job = read_job(body, sample.route)
    constraints = Constraints.of(job.sent, job.route)
    for choice in jobs_of(job):
        answer = read_bare_answer(choice.response)
        found = with_no_model(answer, choice, constraints)
        calls = {"tool_calls": None} if answer.message.tool_calls else {}
        yield calls | {finding.kind: finding for finding in found}
