# SPDX-License-Identifier: Apache-2.0
"""Rewrites a stream's events as they arrive. What it cannot read passes as it is."""

import re

import orjson

from vllm_audit.gateway.asking import Ask

_EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_DATA = re.compile(rb"^data: ?([^\r\n]*)", re.MULTILINE)


def stripped(data: bytes, ask: Ask) -> bytes | None:
    """The JSON of a response or a chunk, for the app. None if it is to get none."""
    try:
        answer = orjson.loads(data)
        return (
            (orjson.dumps(answer) if ask.added else data) if ask.strip(answer) else None
        )
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return data


class EventFilter:
    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._buffer = bytearray()
        self.ending = b""
        """The event that tells the app that it has everything. It is held back."""

    def feed(self, data: bytes) -> bytes:
        """What the app can be given now."""
        buffer, ready, start = self._buffer, [], 0
        searched = max(len(buffer) - 3, 0)
        buffer += data
        while not self.ending and (
            end := _EVENT_END.search(buffer, max(start, searched))
        ):
            event, start = bytes(buffer[start : end.end()]), end.end()
            ready.append(self._rewritten(event))
        del buffer[:start]
        return b"".join(ready)

    def rest(self) -> bytes:
        return self.ending + self._buffer

    def _rewritten(self, event: bytes) -> bytes:
        if (line := _DATA.search(event)) is None:
            return event
        if (data := stripped(line[1], self._ask)) is None:
            return b""
        event = event[: line.start(1)] + data + event[line.end(1) :]
        if data.startswith(b"[DONE]") or self._ask.has_ended:
            self.ending, event = event, b""
        return event
