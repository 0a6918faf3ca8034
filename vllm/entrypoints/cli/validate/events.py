# SPDX-License-Identifier: Apache-2.0
"""Turns a response that was saved as text or events into what the endpoint takes."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from vllm.entrypoints.cli.validate.parts import Parts
from vllm.validation.verdicts import BadRequest
from vllm.validation.wire.document import MAX_POSITIONS, OverLimit, check_limit

MAX_LINES = 8 * MAX_POSITIONS

# Not str.splitlines, which also breaks at characters that JSON strings may hold.
_LINE_END = re.compile(r"\r\n|\r|\n")
_EVENT_FIELD = re.compile(r"[\s\ufeff]*+(data|event|id|retry|):")


def decode_response(response: Any, parts: Parts) -> Any:
    """Return a completion or a list of chunks.

    What cannot be decoded stays text. The executor may have sent it that way, so
    it has to end in a verdict and not in an error of the caller's. A limit is
    ours, not the executor's damage, so that raises OverLimit.
    """
    if isinstance(response, str):
        if _EVENT_FIELD.match(response):
            return _chunks([response], parts)
        response = _decoded(response, parts)
    # With `choices`, that is what the user was given, whatever else is beside it.
    if isinstance(response, dict) and "choices" not in response:
        response = response.get("events", response)
    if isinstance(response, list) and all(isinstance(item, str) for item in response):
        return _chunks(response, parts)
    return response


def _chunks(texts: list[str], parts: Parts) -> list[Any]:
    line_ends = sum(max(text.count("\n"), text.count("\r")) for text in texts)
    check_limit(len(texts) + line_ends, MAX_LINES, "lines of events")
    chunks: list[Any] = []
    parts.count(b"[")
    for chunk in _decoded_events(texts, parts):
        if chunks and isinstance(chunks[-1], str):
            break  # That damage decides the verdict, so the rest is not parsed.
        chunks.append(chunk)
    else:
        # The last is [DONE], or half an event where the connection broke.
        if chunks and isinstance(chunks[-1], str):
            chunks.pop()
    parts.count(b"]")
    return chunks


def _decoded_events(texts: Iterable[str], parts: Parts) -> Iterator[Any]:
    for lines in _event_data(texts):
        chunk = _decoded("\n".join(lines), parts)
        if isinstance(chunk, str) and len(lines) > 1:
            # Saved without the blank lines.
            yield from (_decoded(line, parts) for line in lines)
        else:
            yield chunk


def _event_data(texts: Iterable[str]) -> Iterator[list[str]]:
    data: list[str] = []
    for line in (line for text in texts for line in _lines(text)):
        field, _, value = line.lstrip("\ufeff \t").partition(":")
        if field == "data" and value.strip():
            data.append(value.strip(" \t"))
        elif data and not line.strip():
            yield data
            data = []
    if data:
        yield data


def _lines(text: str) -> Iterator[str]:
    """One at a time, so that a refusal need not wait for all of them."""
    start = 0
    for end in _LINE_END.finditer(text):
        yield text[start : end.start()]
        start = end.end()
    yield text[start:]


def _decoded(text: str, parts: Parts) -> Any:
    try:
        return parts.decode(text.encode(errors="surrogatepass"))
    except OverLimit:
        raise
    except BadRequest:
        return text
