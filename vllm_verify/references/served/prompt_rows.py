# SPDX-License-Identifier: Apache-2.0
"""Empties the rows of a long prompt as a reply arrives, since nothing reads them."""

import json
import re
from asyncio import to_thread
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import Any

# Within a string, JSON would have a backslash before the second quote.
_START_OF_ROWS = re.compile(r'"(prompt_logprobs|top_logprobs|content)"\s*:\s*\[')
_SPACE, _END_OF_ROW = re.compile(r"\s+"), re.compile(r"\s*([,\]])")
_LONGEST_START, _LONGEST_ROW = 256, 2**20
_decode_at = json.JSONDecoder().raw_decode


async def without_prompt_rows(
    tokens: Sequence[int], kept: int, chunks: AsyncIterator[bytes]
) -> AsyncIterator[bytes]:
    """Each array of rows stays whole in its last `kept`. The rows before them, which
    are those of `tokens`, keep only what shows which token was scored."""
    rows = _Rows(tokens, kept)
    async for chunk in chunks:
        yield await to_thread(rows.feed, chunk)
    yield rows.rest()


class _Rows:
    """Its text is Latin-1, which has a character for each byte."""

    def __init__(self, tokens: Sequence[int], kept: int) -> None:
        self._tokens, self._kept = tokens, kept
        self._unread, self._is_in_rows, self._place = "", False, 0
        self._latest = deque[tuple[str, str]]()
        """Each row as it came, and emptied."""

    def feed(self, chunk: bytes) -> bytes:
        text, at, out = self._unread + chunk.decode("latin-1"), 0, []
        while True:
            if not self._is_in_rows:
                start = _START_OF_ROWS.search(text, at)
                end = start.end() if start else max(at, len(text) - _LONGEST_START)
                out.append(text[at:end])
                at = end
                if not start:
                    break
                self._is_in_rows, self._place = True, 0
            at = space.end() if (space := _SPACE.match(text, at)) else at
            if (found := _row_at(text, at)) is None:
                if len(text) - at < _LONGEST_ROW and not text.startswith("]", at):
                    break
                is_last = True  # The reader says what is wrong with the rest.
            else:
                row, ending = found
                self._latest.append((text[at : ending.end()], self._emptied(row)))
                at, is_last = ending.end(), ending[1] == "]"
                self._place += 1
            if len(self._latest) > self._kept:
                out.append(self._latest.popleft()[1])
            if is_last:
                out += (whole for whole, _ in self._latest)
                self._latest, self._is_in_rows = deque(), False
        self._unread = text[at:]
        return "".join(out).encode("latin-1")

    def rest(self) -> bytes:
        return "".join((*(w for w, _ in self._latest), self._unread)).encode("latin-1")

    def _emptied(self, row: Any) -> str:
        if not isinstance(row, dict) or self._place >= len(self._tokens):
            return "null,"
        token = self._tokens[self._place]
        if row.get("token_id") == token:
            return f'{{"token_id":{token}}},'
        return f'{{"{token}":0}},' if str(token) in row else "{},"


def _row_at(text: str, at: int) -> tuple[Any, re.Match[str]] | None:
    """None until the row has arrived, with what follows it."""
    try:
        row, end = _decode_at(text, at)
    except (ValueError, RecursionError):
        return None
    return (row, ending) if (ending := _END_OF_ROW.match(text, end)) else None
