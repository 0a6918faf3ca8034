# SPDX-License-Identifier: Apache-2.0
"""Rewrites a stream's events as they arrive. What it cannot read passes as it is."""

import re

from vllm_audit.gateway.reply_filter import ReplyFilter

# The first is several times as quick, and few streams have a carriage return.
_USUAL_END, _ANY_END = re.compile(rb"\n\n"), re.compile(rb"\n\n|\n\r\n|\r\r")
_DATA = re.compile(rb"(?<![^\r\n])(?:\xef\xbb\xbf)?data: ?([^\r\n]*)(?:\r\n|[\r\n])?")
# Blank lines and comments, which keep a connection alive.
_IDLE_LINES = re.compile(rb"(?:(?::[^\r\n]{0,1024})?[\r\n])++")


class EventFilter:
    def __init__(self, reply_filter: ReplyFilter) -> None:
        self._filter, self._end = reply_filter, _USUAL_END
        self.unread = bytearray()
        self.ending = b""
        """The event that tells the app that it has everything. It is held back."""

    def feed(self, data: bytes) -> bytes:
        """What the app can be given now."""
        buffer, ready, start = self.unread, [], 0
        searched = max(len(buffer) - 2, 0)
        buffer += data
        if b"\r" in data:
            self._end = _ANY_END
        while not self.ending and start < len(buffer):
            if end := _IDLE_LINES.match(buffer, start):
                ready.append(bytes(buffer[start : end.end()]))
            elif end := self._end.search(buffer, max(start, searched)):
                ready.append(self._rewritten(bytes(buffer[start : end.end()])))
            else:
                break
            start = end.end()
        del buffer[:start]
        return b"".join(ready)

    def rest(self) -> bytes:
        """Call it once. Some clients take a last event that has no end."""
        last = bytes(self.unread)
        if not self.ending:
            last = self._rewritten(last)
        return self.ending + last

    def _rewritten(self, event: bytes) -> bytes:
        if not (lines := list(_DATA.finditer(event))):
            return event
        data, last = b"\n".join([line[1] for line in lines]), lines[-1]
        if data.startswith(b"[DONE]"):
            self.ending = event
            return b""
        if (stripped := self._filter.stripped(data)) is None:
            return b""
        if stripped is not data:
            before = _DATA.sub(b"", event[: last.start()])
            name = event[last.start() : last.start(1)]
            event = before + name + stripped + event[last.end(1) :]
        if self._filter.has_ended:
            self.ending, event = event, b""
        return event
