# SPDX-License-Identifier: Apache-2.0
"""Turns a response that was saved as text or events into what the endpoint takes."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from vllm.validation.verdicts import BadRequest
from vllm.validation.wire.document import decode_document

# Not str.splitlines, which also breaks at characters that JSON strings may hold.
_LINE_END = re.compile(r"\r\n|\r|\n")
_EVENT_FIELD = re.compile(r"[\s\ufeff]*+(data|event|id|retry|):")


def decode_response(response: Any) -> Any:
    """Return a completion or a list of chunks.

    What cannot be decoded stays text. The executor may have sent it that way, so
    it has to end in a verdict and not in an error of the caller's.
    """
    if isinstance(response, str):
        if _EVENT_FIELD.match(response):
            return _chunks([response])
        response = _decoded(response)
    # With `choices`, that is what the user was given, whatever else is beside it.
    if isinstance(response, dict) and "choices" not in response:
        response = response.get("events", response)
    if isinstance(response, list) and all(isinstance(item, str) for item in response):
        return _chunks(response)
    return response


def _chunks(texts: Iterable[str]) -> list[Any]:
    chunks: list[Any] = []
    for lines in _event_data(texts):
        chunk = _decoded("\n".join(lines))
        if isinstance(chunk, str) and len(lines) > 1:
            chunks += map(_decoded, lines)  # Saved without the blank lines.
        else:
            chunks.append(chunk)
    # The last is [DONE], or half an event where the connection broke.
    if chunks and isinstance(chunks[-1], str):
        chunks.pop()
    return chunks


def _event_data(texts: Iterable[str]) -> Iterator[list[str]]:
    data: list[str] = []
    for line in (line for text in texts for line in _LINE_END.split(text)):
        field, _, value = line.lstrip("\ufeff \t").partition(":")
        if field == "data" and value.strip():
            data.append(value.strip(" \t"))
        elif data and not line.strip():
            yield data
            data = []
    if data:
        yield data


def _decoded(text: str) -> Any:
    try:
        return decode_document(text.encode(errors="surrogatepass"))
    except BadRequest:
        return text
