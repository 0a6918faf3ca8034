# SPDX-License-Identifier: Apache-2.0
"""An exact mismatch, as what was expected against what the provider gave.

The figures are read from the result's `detail`, which stored results have too.
"""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from os.path import commonprefix
from typing import NamedTuple

import regex

from vllm_audit.answers.differences import Bill
from vllm_audit.answers.transcript import Transcript, as_text, objects
from vllm_verify.result import ValidationResponse
from vllm_verify.wire.shapes import Json

_CONTEXT, _MOST_COMPARED = 80, 2000
# A word, or one character of a script that has no spaces.
_WORD = regex.compile(r"(?V1)[\w--\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]+|\X")
_IN_DETAIL = {
    "Token number {at}, by its id": r"position (?P<at>\d+): the draw gives "
    r"(?P<expected>\S+), but (?P<got>\S+) was reported",
    "The most tokens in the answer": r"The answer has (?P<got>\d+) tokens, but "
    r"`max_tokens` is (?P<expected>\d+)",
}
_PARAMETER = re.compile(r"The artifact's `(\w+)` is not")
_PAST_THE_END = re.compile(r"goes on past position (\d+)")


class Piece(NamedTuple):
    expected: str
    got: str


class Mismatch(NamedTuple):
    what: str
    pieces: list[Piece]


def _of(what: str, expected: object, got: object) -> Mismatch:
    return Mismatch(what, [Piece(str(expected), str(got))])


def mismatch_of(
    result: ValidationResponse,
    bill: Bill | None,
    request: Json,
    transcript: Transcript,
    choice: int,
) -> Mismatch | None:
    detail = result.detail or ""
    for what, pattern in _IN_DETAIL.items():
        if found := re.search(pattern, detail):
            number = int(found.groupdict().get("at", 0)) + 1
            return _of(what.format(at=number), *found.group("expected", "got"))
    if found := _PARAMETER.search(detail):
        asked = as_text(request.get(found[1])) or "the default"
        used = as_text(_artifact(transcript, choice).get(found[1])) or "none"
        return _of(f"The setting `{found[1]}`", asked, used)
    if found := _PAST_THE_END.search(detail):
        end = f"at token number {int(found[1]) + 1}"
        return _of("The end of the answer", end, "more tokens after it")
    if "The finish reason does not follow" in detail:
        given = (as_text(p.get("finish_reason")) for p in transcript.pieces(choice))
        if got := next(filter(None, given), None):
            return _of("The finish reason", "another, or more tokens", got)
    expected = result.expected_text
    if expected is not None and choice < len(transcript.replies):
        got = "".join(part.name + part.text for part in transcript.replies[choice])
        if got != expected:
            return Mismatch("The text", list(_pieces(expected, got)))
    return bill and _of(f"The {bill.kind} tokens on the bill", bill.due, bill.billed)


def _artifact(transcript: Transcript, choice: int) -> Json:
    """Its header and its sampling values, which a stream has in one piece."""
    for piece in transcript.pieces(choice):
        for artifact in objects(piece.get("artifact")):
            for sampling in objects(artifact.get("sampling")):
                return artifact | sampling
    return {}


def _pieces(expected: str, got: str) -> Iterator[Piece]:
    """From just before their first difference. What both have is cut short."""
    start = max(len(commonprefix([expected, got])) - _CONTEXT, 0)
    rests = [text[start:] for text in (expected, got)]
    ours, theirs = (_WORD.findall(text[:_MOST_COMPARED]) for text in rests)
    changes = SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
    is_cut = max(map(len, rests)) > _MOST_COMPARED
    if is_cut and len(changes) > 2 and changes[-2][0] == "equal":
        changes = changes[: -1 if changes[-1][0] != "equal" else None]  # By our cut.
    yield from [Piece("…", "…")] * bool(start)
    for kind, a, b, c, d in changes:
        piece = Piece("".join(ours[a:b]), "".join(theirs[c:d]))
        if kind == "equal" and b - a > _CONTEXT:
            half = _CONTEXT // 2
            ends = "".join([*ours[a : a + half], " … ", *ours[b - half : b]])
            piece = Piece(ends, ends)
        yield piece
    yield from [Piece("…", "…")] * is_cut
