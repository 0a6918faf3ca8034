# SPDX-License-Identifier: Apache-2.0
"""Notes what a reply shows, and strips from it what the gateway asked for."""

import json
from collections.abc import Callable, Sized
from typing import Any

import orjson

from vllm_audit.answers.bulk import replaced
from vllm_audit.config.routers import upstream_named_in
from vllm_audit.gateway.added_fields import AddedField, ProviderRequest
from vllm_verify.wire.fields import MOVED
from vllm_verify.wire.routes import Route
from vllm_verify.wire.shapes import Json

# How their names end. SGLang has `response_token_ids`.
_FIELDS_OF = {
    AddedField.ARTIFACT: ("artifact", "artifact_offset"),
    AddedField.TOKEN_IDS: ("token_ids",),
}
_BILLED = ("prompt_tokens", "input_tokens"), ("completion_tokens", "output_tokens")
_TOKENS = "token_ids", "response_token_ids", "logprobs"
_LONG_BYTES = 2**14
_LAST_EVENTS = "response.completed", "response.incomplete"
# Where any route has its output, and what only labels it there.
_OUTPUTS = {"choices", "output", "output_text", "delta", "text", "item", "part"}
_LABELS = {
    *("index", "role", "finish_reason", "native_finish_reason", "stop_reason"),
    *("error", "format", "verbosity", "prompt_token_ids"),
}


class ReplyFilter:
    """Of one reply: a whole response, or the chunks of a stream in turn."""

    def __init__(self, outgoing: ProviderRequest) -> None:
        self.outgoing = outgoing
        self._endings = tuple(n for e in outgoing.added for n in _FIELDS_OF.get(e, ()))
        self._added_logprobs = AddedField.LOGPROBS in outgoing.added
        self._has_error = self._has_output = self._is_changed = False
        self.has_artifact = self.has_tokens = self.has_usage = False
        self.has_finished = self.has_ended = False
        self.upstream: str | None = None
        """The first that a router has named."""
        self.billed = [0, 0]
        """The tokens of the prompt and of the answer, as far as `usage` says."""

    @property
    def is_error(self) -> bool:
        """An `error` beside any output is no way around a check."""
        return self._has_error and not self._has_output

    def stripped(self, data: bytes) -> bytes | None:
        """JSON for the app, or None if it is to get none. What cannot be read passes
        as it is, and counts as output."""
        try:
            is_long = len(data) > _LONG_BYTES
            light = replaced(data, self._is_bulk, b"true") if is_long else data
            value, encode = _decode(light)
            if type(value) is dict:
                self._is_changed = False
                if not self._strip(value):
                    return None
                return encode(value) if self._is_changed else data
        except (ValueError, RecursionError):
            pass
        self._has_output |= bool(data.strip())
        return data

    def _is_bulk(self, name: str, field: Sized) -> bool:
        """To build a long answer's logprobs, only to strip them, would hold up every
        other stream."""
        is_added = self._added_logprobs and name == "logprobs"
        return (is_added or name.endswith(self._endings)) and len(field) > _LONG_BYTES

    def _strip(self, answer: Json) -> bool:
        """False if none of it is the app's."""
        self.upstream = self.upstream or upstream_named_in(answer)
        choices = _objects(answer.get("choices"))
        wholes = _objects([answer, answer.get("response")])
        for part in wholes + choices:
            self._strip_part(part)
            if type(moved := part.get(MOVED)) is dict:
                self._strip_part(moved)
        if not self._has_output:
            self._has_output = any(map(_has_output, wholes))
            self._has_error |= any(map(_has_error, wholes + choices))
        for part in wholes:
            self._note_usage(part)
        if self.outgoing.route == Route.RESPONSES:
            self.has_ended |= answer.get("type") in _LAST_EVENTS
        elif self.outgoing.route == Route.MESSAGES:
            self._note_message(answer)
        if "usage" not in answer:
            return True
        self.has_usage |= (has_usage := answer["usage"] is not None)
        if AddedField.USAGE not in self.outgoing.added:
            return True
        del answer["usage"]
        self._is_changed = True
        is_end = any(choice.get("finish_reason") for choice in choices)
        return not has_usage or is_end or _has_output(answer) or _has_error(answer)

    def _note_usage(self, part: Json) -> None:
        if type(usage := part.get("usage")) is dict:
            for index, names in enumerate(_BILLED):
                counts = (n for n in map(usage.get, names) if type(n) is int)
                self.billed[index] = min(max([self.billed[index], *counts]), 2**31)

    def _note_message(self, answer: Json) -> None:
        for part in _objects([answer, answer.get("message"), answer.get("delta")]):
            self._has_output |= _holds([part.get("content"), part.get("content_block")])
            self.has_finished |= bool(part.get("stop_reason"))
            self._note_usage(part)
        self.has_ended |= answer.get("type") == "message_stop"

    def _strip_part(self, part: Json) -> None:
        self.has_artifact |= bool(part.get("artifact"))
        self.has_tokens |= any(map(part.get, _TOKENS))
        self.has_finished |= bool(part.get("finish_reason"))
        for name in [name for name in part if name.endswith(self._endings)]:
            del part[name]
            self._is_changed = True
        if self._added_logprobs and part.get("logprobs") is not None:
            part["logprobs"], self._is_changed = None, True


def _decode(data: bytes) -> tuple[Any, Callable[[Any], bytes]]:
    """With what writes it again. Clients take more than orjson does: NaN, -Infinity,
    a lone surrogate, a byte order mark and a broken character."""
    try:
        return orjson.loads(data), _encode_quickly
    except orjson.JSONDecodeError:
        return json.loads(data.decode("utf-8-sig", "replace"), strict=False), _encode


def _encode_quickly(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # It reads deeper than it writes.
        return _encode(value)


def _encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _objects(values: Any) -> list[Json]:
    return [v for v in values if type(v) is dict] if type(values) is list else []


def _has_error(part: Json) -> bool:
    return bool(part.get("error")) or "error" in (part.get("object"), part.get("type"))


def _has_output(answer: Json) -> bool:
    # Go's clients take a name in any case.
    return any(_holds(v) for name, v in answer.items() if name.casefold() in _OUTPUTS)


def _holds(value: Any) -> bool:
    if type(value) is dict:
        return any(_holds(v) for name, v in value.items() if name not in _LABELS)
    return any(map(_holds, value)) if type(value) is list else bool(value)
