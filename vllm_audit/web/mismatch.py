# SPDX-License-Identifier: Apache-2.0
"""An exact mismatch, as what was expected against what the provider gave.

The figures are read from the result's `detail`, which stored results have too.
"""

import re
from collections.abc import Iterator
from os.path import commonprefix
from typing import NamedTuple

from vllm_audit.answers.transcript import Transcript, as_text, objects
from vllm_verify.result import ValidationResponse
from vllm_verify.wire.shapes import Json

_CONTEXT, _SHOWN = 80, 600
_IN_DETAIL = {
    "Token number {at}, by its id": r"position (?P<at>\d+): the draw gives "
    r"(?P<expected>\S+), but (?P<got>\S+) was reported",
    "The {kind} tokens on the bill": r"`usage` claims (?P<got>\d+) (?P<kind>\w+) "
    r"tokens, (?:but the \w+ has|and not) (?P<expected>\d+)",
    "The most tokens in the answer": r"The answer has (?P<got>\d+) tokens, but "
    r"`max_tokens` is (?P<expected>\d+)",
}
_OVERCHARGE = re.compile(r"It billed (\d+), which is ([\d,]+) tokens? more")
_PARAMETER = re.compile(r"The artifact's `(\w+)` is not")
_PAST_THE_END = re.compile(r"goes on past position (\d+)")


class Mismatch(NamedTuple):
    what: str
    expected: str
    got: str
    same: str = ""
    """What both begin with."""


def mismatch_of(
    result: ValidationResponse,
    request: Json,
    transcript: Transcript,
    choice: int,
) -> Mismatch | None:
    detail = result.detail or ""
    for what, pattern in _IN_DETAIL.items():
        if found := re.search(pattern, detail):
            values = found.groupdict()
            number = int(values.pop("at", 0)) + 1
            return Mismatch(
                what.format(at=number, **values), *found.group("expected", "got")
            )
    if found := _OVERCHARGE.search(detail):
        due = int(found[1]) - int(found[2].replace(",", ""))
        return Mismatch("The tokens on the bill", str(due), found[1])
    if found := _PARAMETER.search(detail):
        asked = as_text(request.get(found[1])) or "the default"
        used = as_text(_artifact(transcript, choice).get(found[1])) or "none"
        return Mismatch(f"The setting `{found[1]}`", asked, used)
    if found := _PAST_THE_END.search(detail):
        end = f"at token number {int(found[1]) + 1}"
        return Mismatch("The end of the answer", end, "more tokens after it")
    if "`usage.total_tokens` is not the sum" in detail:
        return _of_total(transcript)
    if "The finish reason does not follow" in detail:
        given = (as_text(p.get("finish_reason")) for p in _pieces(transcript, choice))
        if got := next(filter(None, given), None):
            return Mismatch("The finish reason", "another, or more tokens", got)
    expected = _text_of_tokens(result)
    if expected is not None and choice < len(transcript.replies):
        got = "".join(part.name + part.text for part in transcript.replies[choice])
        return _of_texts(expected, got) if got != expected else None
    return None


def _pieces(transcript: Transcript, index: int) -> Iterator[Json]:
    """Of one choice."""
    for chunk in transcript.chunks:
        for piece in objects(chunk.get("choices", chunk)):
            if (piece.get("index") or 0) == index:
                yield piece


def _artifact(transcript: Transcript, choice: int) -> Json:
    """Its header and its sampling values, which a stream has in one piece."""
    for piece in _pieces(transcript, choice):
        for artifact in objects(piece.get("artifact")):
            for sampling in objects(artifact.get("sampling")):
                return artifact | sampling
    return {}


def _of_total(transcript: Transcript) -> Mismatch | None:
    usages = [u for chunk in transcript.chunks for u in objects(chunk.get("usage"))]
    names = "prompt_tokens", "completion_tokens", "total_tokens"
    match [usage.get(name) for usage in usages[-1:] for name in names]:
        case [int(prompt), int(completion), int(total)]:
            return Mismatch(
                "All tokens on the bill", str(prompt + completion), str(total)
            )
    return None


def _text_of_tokens(result: ValidationResponse) -> str | None:
    if result.expected_text is not None:
        return result.expected_text
    is_reworded = any(finding.kind == "wording" for finding in result.findings)
    scores = result.distance and result.distance.positions
    return "".join(scores.text) if is_reworded and scores else None


def _of_texts(expected: str, got: str) -> Mismatch:
    """From just before their first difference."""
    at = len(commonprefix([expected, got]))
    same = ("…" if at > _CONTEXT else "") + got[max(at - _CONTEXT, 0) : at]
    rests = (
        text[at : at + _SHOWN] + ("…" if len(text) > at + _SHOWN else "")
        for text in (expected, got)
    )
    return Mismatch(
        f"The text, from character {at + 1:,}", next(rests), next(rests), same
    )
