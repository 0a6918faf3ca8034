# SPDX-License-Identifier: Apache-2.0
"""Turns the forms in which a response is stored into a completion or its chunks."""

import secrets
from dataclasses import dataclass
from typing import Any

from vllm_verify.verdicts import BadRequest, CheckFailed, Reason
from vllm_verify.wire.document import BodyMeter, Decode, OverLimit, decode_metered
from vllm_verify.wire.events import EVENTS_START, read_events
from vllm_verify.wire.fields import STORED_EVENTS, FieldScan
from vllm_verify.wire.routes import Route
from vllm_verify.wire.shapes import malformed

_ANSWER_FIELDS = "choices", "output", "content", "events"


@dataclass(frozen=True)
class Reshaped:
    """One choice of any route's response, as a chat completion or its chunks."""

    response: Any
    scan: FieldScan
    """What was doubtful or unchecked in the parts that it no longer has."""


def unwrap(
    response: Any,
    scan: FieldScan,
    route: Route = Route.CHAT,
    decode: Decode = decode_metered,
) -> Any:
    """The executor may have sent damaged text, so that raises CheckFailed. A limit is
    ours, so that raises OverLimit."""
    if isinstance(response, Reshaped):
        scan.anomalies += response.scan.anomalies
        scan.unchecked |= response.scan.unchecked
        scan.in_message |= response.scan.in_message
        return response.response
    if isinstance(response, str):
        if EVENTS_START.match(response):
            texts = read_events(response, scan.anomalies, True, route)
            return _decode_chunks(texts, decode)
        text = response.removeprefix("\ufeff").encode(errors="surrogatepass")
        (response,) = _decode_values([text], b"", b"", decode)
    if message := _error_message(response):
        detail = f"The response is an error: {message:.500}"
        raise CheckFailed(
            Reason.ERROR_RESPONSE, detail.encode(errors="replace").decode()
        )
    # With `choices`, that is what the user was given, whatever else is beside it.
    if (
        isinstance(response, dict)
        and "events" in response
        and "choices" not in response
    ):
        scan.add([response], STORED_EVENTS)
        response = response["events"]
    if isinstance(response, list) and set(map(type, response)) == {str}:
        lines = "\n".join(response)
        texts = read_events(lines, scan.anomalies, False, route)
        return _decode_chunks(texts, decode)
    return response


def _error_message(response: Any) -> str | None:
    """None if an answer is beside the error, which would otherwise hide it."""
    match response:
        case {"error": str(message) | {"message": str(message)}} | {
            "object": "error",
            "message": str(message),
        } if all(response.get(name) is None for name in _ANSWER_FIELDS):
            return message
    return None


def _decode_chunks(texts: list[bytes], decode: Decode) -> list[Any]:
    return _decode_values(texts, b"[", b"]", decode) if texts else []


def _decode_values(
    texts: list[bytes], opening: bytes, closing: bytes, decode: Decode
) -> list[Any]:
    """Decode them as the `response` of one body, so that they share its limits."""

    def body(separator: bytes) -> bytes:
        return b'{"response":%b%b%b}' % (opening, separator.join(texts), closing)

    # No text can hold this, so it comes out between them only if each is one value.
    fence = f"fence-{secrets.token_hex(8)}"
    try:
        BodyMeter().add(body(b","))
        decoded = decode(body(b',"%b",' % fence.encode()))
    except OverLimit:
        raise
    except BadRequest:
        raise malformed(_NOT_JSON) from None
    values = decoded["response"] if opening else [decoded["response"]]
    if (
        type(decoded) is not dict
        or len(decoded) > 1
        or len(values) != 2 * len(texts) - 1
        or values[1::2].count(fence) != len(texts) - 1
    ):
        raise malformed(_NOT_JSON)
    return values[::2]


_NOT_JSON = "The response, or one of its events, is not JSON."
