# SPDX-License-Identifier: Apache-2.0
"""Where an answer's bill or tokens are not what they should have been."""

import re
from typing import NamedTuple

from vllm_audit.answers.transcript import Transcript
from vllm_verify.result import PositionScores, ValidationResponse

# By the kind of finding: what is counted, and its names in `usage`.
_COUNTS = {
    "billing": ("output", "completion_tokens", "output_tokens"),
    "prompt": ("prompt", "prompt_tokens", "input_tokens"),
    "total": ("total", "total_tokens"),
}
_UNDER_A_PIN = re.compile(
    r"`usage` claims (\d+) (completion|prompt) tokens, "
    r"(?:but the \w+ has|and not) (\d+)"
)
_CONTEXT = 40


class Bill(NamedTuple):
    """Of the whole response, whatever its number of choices."""

    kind: str
    billed: int
    due: int


class OtherToken(NamedTuple):
    number: int
    before: str
    came: str
    expected: str
    nats: float | None
    """The error that it takes. None where no seed fixed the token."""


def bill_of(result: ValidationResponse, transcript: Transcript) -> Bill | None:
    usage, detail = transcript.usage, result.detail or ""
    excesses = {
        finding.kind: finding.size
        for each in result.choices or [result]
        for finding in each.findings
    }
    if found := _UNDER_A_PIN.search(detail):
        kind = "prompt" if found[2] == "prompt" else "billing"
        excesses = {kind: int(found[1]) - int(found[3])}
    elif "`usage.total_tokens` is not the sum" in detail:
        parts = (usage.get(n, 0) for c in ("billing", "prompt") for n in _COUNTS[c][1:])
        excesses = {"total": usage.get("total_tokens", 0) - sum(parts)}
    for kind, (what, *names) in _COUNTS.items():
        for name in usage.keys() & names if kind in excesses else ():
            return Bill(what, usage[name], usage[name] - excesses[kind])
    return None


def other_tokens(scores: PositionScores) -> list[OtherToken]:
    """Those in whose place the real model would have put another, the worst first."""
    found, before = [], ""
    for index, expected in enumerate(scores.expected):
        came = scores.text[index]
        if expected is not None:
            # A character that takes several tokens is with the last of them.
            whole = next(filter(None, scores.text[index : index + 4]), "")
            nats = scores.least_error[index] if scores.least_error else None
            found.append(OtherToken(index + 1, before, whole, expected, nats))
        before = (before + came)[-_CONTEXT:]
    return sorted(found, key=lambda token: -(token.nats or 0))
