# SPDX-License-Identifier: Apache-2.0
"""Finds the JSON objects in a text: one a line, indented, or in a top-level array.

A streaming JSON parser would give no line numbers and could not go on after a
damaged record. So this only matches brackets, and leaves the parsing to others.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

import msgspec

from vllm_verify.wire.document import MAX_BODY_BYTES, MAX_CONTAINERS

SEGMENT_CHARS = 2**21
# Far above the decoder's limit. It only ends the scan of a hopeless record early.
_MAX_DEPTH = 1000

# With the marks that editors and `cat` leave: byte-order mark, Ctrl-Z, separator.
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff\x1a\x1e]*+")
_STRING_BODY = r'(?:[^"\\\n]++|\\.)*+'
_REST_OF_STRING = re.compile(_STRING_BODY)
_UP_TO_BRACKET = re.compile(rf'(?:[^"{{}}\[\]]++|"{_STRING_BODY}")*+')
_ARRAY_ITEM = re.compile(r".[^{\]]*+")
_OPENING_LINE = re.compile(r"[ \t\ufeff]*+\{")
_RECORD_KEY = re.compile(r'\s*"(request|response|executor)"\s*:')


class Piece(NamedTuple):
    """The text of one object, or else what is wrong at this line."""

    line: int
    text: str = ""
    problem: str | None = None


class _OpenObject:
    """An object whose closing brace is still to come."""

    def __init__(self, line: int, column: int) -> None:
        self.line = self._last_line = line
        self.depth = 0
        self.problem: str | None = None
        self._column = column
        self._parts: list[str] = []
        self._size = self._containers = 0
        self._in_string = False
        self._awaits_value = False

    def read(self, line: int, text: str, start: int) -> int:
        """Take `text` from `start` up to the closing brace, and return the end."""
        if not text.isspace():
            self._last_line = line
        if self.problem:
            return len(text)
        end = self._scan(text, start)
        part = text[start:end]
        self._parts.append(part)
        self._size += len(part)
        if not part.isspace():
            self._awaits_value = part.rstrip().endswith((",", ":", "["))
        if self._size > MAX_BODY_BYTES:
            self.problem = f"The record is over the limit of {MAX_BODY_BYTES} bytes."
        return end

    def is_cut_off_by(self, line: str) -> bool:
        """Whether this line starts the next record, and not a value of this one."""
        opening = _OPENING_LINE.match(line)
        if not opening or opening.end() - 1 > self._column + line.startswith("\ufeff"):
            return False
        return bool(
            self.problem
            or not self._awaits_value
            or _RECORD_KEY.match(line, opening.end())
            or ('"request":' in line and '"response":' in line)
        )

    def piece(self) -> Piece:
        if self.problem or self.depth:
            unclosed = "The record is cut short: a bracket is never closed."
            extent = _extent(self.line, self._last_line)
            return Piece(self.line, problem=(self.problem or unclosed) + extent)
        text = "".join(self._parts)
        self._parts.clear()
        return Piece(self.line, text)

    def _scan(self, text: str, at: int) -> int:
        while not self.problem:
            skip = _REST_OF_STRING if self._in_string else _UP_TO_BRACKET
            at = _end_of(skip, text, at)
            if at == len(text):
                return at
            character, at = text[at], at + 1
            if character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self.problem = "The record is cut short: a line ends inside a string."
            elif character in "{[":
                self.depth += 1
                self._containers += 1
                if self.depth > _MAX_DEPTH:
                    self.problem = "The record is nested too deeply."
                elif self._containers > MAX_CONTAINERS:
                    limit = f"{MAX_CONTAINERS} arrays and objects"
                    self.problem = f"The record is over the limit of {limit}."
            else:
                self.depth -= 1
                if not self.depth:
                    return at
        return len(text)


def split_objects(stream: TextIO) -> Iterator[Piece]:
    """Yield each object as soon as it ends. Only that one is held in memory."""
    current: _OpenObject | None = None
    stray: tuple[int, int, str] | None = None  # first line, last line, how it starts
    in_array = False
    line = 0
    for line, starts_line, text in _segments(stream):
        if current and starts_line and current.is_cut_off_by(text):
            yield current.piece()
            current = None
        at = 0
        while at < len(text):
            if current:
                at = current.read(line, text, at)
                if not current.depth:
                    yield current.piece()
                    current = None
            elif (at := _end_of(_BETWEEN_RECORDS, text, at)) == len(text):
                break
            elif text[at] == "{":
                if stray:
                    yield _stray_piece(*stray)
                stray = None
                if not at and len(text) <= MAX_BODY_BYTES and _is_one_value(text):
                    yield Piece(line, text.rstrip())
                    break
                current = _OpenObject(line, at)
            elif text[at] == ("]" if in_array else "["):
                in_array, at = not in_array, at + 1
            else:
                first, _, start = stray or (line, line, text[at : at + 24].rstrip())
                stray = first, line, start
                at = _end_of(_ARRAY_ITEM, text, at) if in_array else len(text)

    if current:
        yield current.piece()
    elif stray:
        yield _stray_piece(*stray)
    elif in_array:
        yield Piece(line, problem="The file is cut short: its array is never closed.")


def _is_one_value(text: str) -> bool:
    """Most records are a line of valid JSON, whose brackets need no matching here."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return False
    return True


def _segments(stream: TextIO) -> Iterator[tuple[int, bool, str]]:
    """Lines, the long ones in parts: (line number, whether it starts here, text)."""
    line, starts_line = 1, True
    while text := stream.readline(SEGMENT_CHARS):
        if (len(text) - len(text.rstrip("\\"))) % 2:  # Keep an escape in one part.
            text += stream.read(1)
        yield line, starts_line, text
        starts_line = text.endswith("\n")
        line += starts_line


def _stray_piece(first: int, last: int, start: str) -> Piece:
    problem = f"Expected a JSON object, but found {start!r}.{_extent(first, last)}"
    if start.startswith(("data:", "event:")):
        problem += " For a file of server-sent events, add --request."
    return Piece(first, problem=problem)


def _extent(first: int, last: int) -> str:
    return f" Lines {first} to {last} were skipped." if last > first else ""


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    assert match, "Each pattern matches wherever it is tried."
    return match.end()
