# SPDX-License-Identifier: Apache-2.0
"""Finds what a parser has delivered among an answer's tokens. The rest is markup."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import TypeAdapter

from vllm_verify.references import BROKEN, Vocabulary, is_whole
from vllm_verify.wire.message import Message

_ARGUMENTS = TypeAdapter(dict[str, Any])
# Each one may cost a pass over the text.
_MOST_SPANS = 2048
_MOST_TRIES = 64
# No token that is a part of a character has more characters than this beside it.
_LONGEST_BROKEN_TOKEN = 8


class TextSpan(NamedTuple):
    """Characters that every parser hands on as the model wrote them."""

    start: int
    end: int
    kind: Literal["prose", "name", "string", "number"]
    tool: str = ""
    parameter: str = ""


class Layout(NamedTuple):
    text: str
    spans: list[TextSpan]
    starts: np.ndarray
    """[n] Where each token begins in the text."""
    owners: np.ndarray
    """[n] The span that holds all of the token, or -1."""

    @classmethod
    async def of(
        cls, tokens: list[int], message: Message, vocabulary: Vocabulary
    ) -> Self | None:
        text = await vocabulary.decode(tokens)
        if (spans := find_spans(text, message)) is None:
            return None
        starts, ends = _ranges(text, await vocabulary.texts(tokens))
        owners = np.full(len(tokens), -1)
        for index, span in enumerate(spans):
            first = np.searchsorted(starts, span.start)
            owners[first : np.searchsorted(ends, span.end, "right")] = index
        return cls(text, spans, starts, owners)

    @property
    def has_calls(self) -> bool:
        return any(span.kind == "name" for span in self.spans)

    def is_in(self, *kinds: str) -> np.ndarray:
        """[n]"""
        return np.array([*(s.kind in kinds for s in self.spans), False])[self.owners]


def parsed_arguments(arguments: str) -> dict[str, Any] | None:
    """As far as they go, since the token limit may have cut them."""
    try:
        return _ARGUMENTS.validate_json(
            arguments or "{}", experimental_allow_partial="trailing-strings"
        )
    except ValueError:
        return None


def find_spans(text: str, message: Message) -> list[TextSpan] | None:
    """None unless all is found, or the rest would pass for markup and go unjudged."""
    try:
        spans = sorted(islice(_spans(text, message), _MOST_SPANS + 1))
    except _Missing:
        return None
    return spans if len(spans) <= _MOST_SPANS else None


class _Missing(Exception):
    pass


def _spans(text: str, message: Message) -> Iterator[TextSpan]:
    at = 0
    for prose in message.reasoning, message.content:
        if trimmed := _trimmed(prose):
            own = prose if text.find(prose, at) >= 0 else trimmed
            if (start := text.find(own, at)) < 0:
                raise _Missing
            yield TextSpan(start, at := start + len(own), "prose")
    for name, arguments in message.tool_calls:
        if (parsed := parsed_arguments(arguments)) is None:
            raise _Missing
        start, at = _find(text, at, name)
        yield TextSpan(start, opening := at, "name", name)
        for key, value in parsed.items():
            try:
                _, end = _find(text, at, key)
            except _Missing:  # Some templates sort the keys.
                _, end = _find(text, opening, key)
            for kind, spellings in _leaves(value):
                start, end = _find(text, end, *spellings)
                yield TextSpan(start, end, kind, name, key)
            at = max(at, end)


def _leaves(value: Any) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """Formats differ on how to write true, false and null."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    elif isinstance(value, str) and (value := _trimmed(value)):
        escaped = (json.dumps(value, ensure_ascii=e)[1:-1] for e in (False, True))
        yield "string", (*escaped, value)
    elif type(value) in (int, float):
        yield "number", (repr(value),)


def _trimmed(text: str) -> str:
    return text.rstrip(BROKEN).strip()


def _find(text: str, at: int, *spellings: str) -> tuple[int, int]:
    """Not as a part of a word, which may be the markup's."""
    for spelling in filter(None, spellings):
        start = at - 1
        for _ in range(_MOST_TRIES):
            if (start := text.find(spelling, start + 1)) < 0:
                break
            end = start + len(spelling)
            if not (_splits_a_word(text, start) or _splits_a_word(text, end)):
                return start, end
    raise _Missing


def _splits_a_word(text: str, at: int) -> bool:
    pair = text[at - 1 : at + 1] if at else ""
    return len(pair) == 2 and pair.isascii() and pair.replace("_", "a").isalnum()


def _ranges(text: str, pieces: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """[n] each. The parts of a character share all that lies between whole tokens."""
    starts, ends = np.full((2, len(pieces)), len(text))
    at = broken = 0
    for index, piece in enumerate(pieces):
        reach = at + broken * _LONGEST_BROKEN_TOKEN + len(piece)
        if (start := text.find(piece, at, reach) if is_whole(piece) else -1) < 0:
            starts[index], broken = at, broken + 1
            continue
        ends[index - broken : index] = start
        starts[index], ends[index] = start, (at := start + len(piece))
        broken = 0
    return starts, ends
