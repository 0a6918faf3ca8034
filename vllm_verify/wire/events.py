# SPDX-License-Identifier: Apache-2.0
"""Finds the chunks in a stream's server-sent events, where a client would."""

import re
from collections.abc import Iterator
from typing import Any

import httpx2

from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.document import (
    MAX_POSITIONS,
    OverLimit,
    check_limit,
    decode_document,
)
from vllm_verify.wire.routes import Route

MAX_EVENT_LINES = 8 * MAX_POSITIONS

EVENT_PREFIX = "response."
"""Of the events of /v1/responses."""
EVENTS_START = re.compile(r"[ \t\r\n\ufeff]*+(data|event|id|retry|):")
# The specification says to ignore such a line, but a lenient client would not.
_STRAY_LINE = re.compile(rb"\n(?!data:|event:|id:|retry: ?[0-9]{1,9}\n|:|\n|\Z)")
# One JSON value cannot hold this, so a store has dropped the blank lines.
_RUN_TOGETHER = re.compile(rb"\}[ \t]*+\n[ \t]*+[{\[]")
_DONE = b"[DONE]"
_BLOCK_BYTES = 2**20


def read_events(
    text: str, anomalies: list[str], is_raw: bool, route: Route
) -> list[bytes]:
    """The JSON text of each chunk. `is_raw` says that the line ends are the
    executor's own, and not those of a store that keeps a list of lines."""
    # Anthropic's clients go by an event's name, so that has to be its data's `type`.
    is_named = route is Route.MESSAGES
    data = text.encode(errors="surrogatepass")
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    check_limit(data.count(b"\n") + 1, MAX_EVENT_LINES, "lines of events")
    is_ended = not is_raw or data.endswith(b"\n\n")
    data = b"\n%b\n\n" % data
    if _STRAY_LINE.search(data):
        anomalies.append("A line of the stream is not part of an event.")

    events, found = list(_parse(data)), []
    for kind, payload in events:
        # A store may keep only the lines of data.
        if is_named and (is_raw or kind != "message") and kind != _type_of(payload):
            anomalies.append("An event's name is not the `type` of its data.")
        is_several = b"\n" in payload and _RUN_TOGETHER.search(payload)
        is_own = is_named or (
            route is Route.RESPONSES and kind.startswith(EVENT_PREFIX)
        )
        if kind != "message" and not is_own:
            anomalies.append("The stream has an event of another type than `message`.")
        elif is_several:
            found += payload.split(b"\n")
        else:
            found.append(payload)
        if is_several and len(events) > 1:
            anomalies.append("Some events lack the blank line between them.")
    if b"" in found:
        anomalies.append("The stream has an event with no data.")
        found = list(filter(None, found))

    end = next((i for i, chunk in enumerate(found) if chunk.startswith(_DONE)), None)
    if end is not None:
        if not all(chunk.startswith(_DONE) for chunk in found[end:]):
            anomalies.append("The stream goes on after `[DONE]`.")
        return found[:end]
    is_cut = bool(found) and not _is_json(found[-1])
    if is_cut or (len(events) > 1 and not is_ended):
        anomalies.append("The stream's last event is not complete.")
    return found[:-1] if is_cut else found


def _parse(data: bytes) -> Iterator[tuple[str, bytes]]:
    # Latin-1 passes every byte through, and leaves UTF-8 to the JSON decoder.
    response = httpx2.Response(
        200,
        headers={"Content-Type": "text/event-stream; charset=latin-1"},
        content=(data[i : i + _BLOCK_BYTES] for i in range(0, len(data), _BLOCK_BYTES)),
        request=httpx2.Request("POST", "/"),
    )
    for event in httpx2.EventSource(response, max_event_size=None):
        yield event.event, event.data.encode("latin-1")


def _type_of(data: bytes) -> Any:
    if data.startswith(_DONE):
        return "message"
    try:
        value = decode_document(data)
    except BadRequest:
        return None
    return value.get("type") if isinstance(value, dict) else None


def _is_json(data: bytes) -> bool:
    try:
        decode_document(data)
    except OverLimit:
        raise
    except BadRequest:
        return False
    return True
