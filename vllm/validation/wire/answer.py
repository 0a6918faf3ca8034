# SPDX-License-Identifier: Apache-2.0
"""The untrusted half of a validation: a response, or its chunks, in one shape."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from vllm.validation.verdicts import Finding, Reason
from vllm.validation.wire.artifact import Artifact, read_artifact
from vllm.validation.wire.positions import PackedPositions, join_positions
from vllm.validation.wire.request import as_integer

T = TypeVar("T")

# No token stands behind these, so nothing could vouch for what they hold.
_UNBOUND_FIELDS = ("refusal", "function_call", "audio")

# What a client is shown or billed by. Go's encoding/json would take "Usage" for
# "usage", and so read a value that was never checked.
_DELIVERED_FIELDS = {
    *("choices", "message", "delta", "content", "reasoning", "reasoning_content"),
    *("tool_calls", "index", "function", "name", "arguments", "finish_reason"),
    *("usage", "prompt_tokens", "completion_tokens", "total_tokens"),
    *_UNBOUND_FIELDS,
}


class ToolCall(NamedTuple):
    name: str
    arguments: str


class Message(NamedTuple):
    """The delivered text. Absent, null and empty are the same."""

    content: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass(frozen=True)
class Answer:
    artifact: Artifact
    message: Message
    finish_reason: str
    usage: Usage
    chunk_sizes: tuple[int, ...] | None = None
    """How many positions came with each piece of a stream. The digest leaves this
    out, so a verdict of fraud must not rest on it."""


def read_answer(response: Any) -> Answer:
    """Read a chat completion or a list of chunks, or raise a Finding."""
    if isinstance(response, list):
        return _read_stream(response)
    choice = _only_choice(response)
    if choice is None:
        raise _malformed("The response has no choice.")
    artifact = read_artifact(choice.get("artifact"))
    finish_reason = _field(choice, "finish_reason", str)
    if not finish_reason:
        raise _malformed("The response has no `finish_reason`.")
    message = join_deltas([_field(choice, "message", dict)], indexed=False)
    return Answer(artifact, message, finish_reason, _read_usage(response.get("usage")))


def join_deltas(deltas: list[dict[str, Any]], indexed: bool = True) -> Message:
    """Join a stream's deltas. A whole message is one delta with no call indexes."""
    content, reasoning = [], []
    calls: dict[int, tuple[list[str], list[str]]] = {}
    for delta in deltas:
        _check_object(delta, "A message")
        for unbound in _UNBOUND_FIELDS:
            if unbound in delta and delta[unbound] not in (None, ""):
                raise _malformed("The message has a field that tokens cannot produce.")
        content.append(_field(delta, "content", str))
        reasoning.append(_reasoning(delta))
        for order, call in enumerate(_field(delta, "tool_calls", list)):
            _check_object(call, "A tool call")
            function = _field(call, "function", dict)
            _check_object(function, "A function")
            index = _count(call, "index") if indexed else order
            name, arguments = calls.setdefault(index, ([], []))
            name.append(_field(function, "name", str))
            arguments.append(_field(function, "arguments", str))
    tool_calls = (ToolCall(*map("".join, calls[index])) for index in sorted(calls))
    return Message("".join(content), "".join(reasoning), tuple(tool_calls))


def _read_stream(chunks: list[Any]) -> Answer:
    header, usage, finish_reason = None, None, ""
    deltas, pieces, sizes, count = [], [], [], 0
    for chunk in chunks:
        choice = _only_choice(chunk)
        if chunk.get("usage") is not None:
            usage = chunk["usage"]
        if choice is None:
            continue
        if finish_reason:
            raise _incomplete("A chunk follows the one that ends the stream.")
        finish_reason = _field(choice, "finish_reason", str)
        deltas.append(_field(choice, "delta", dict))
        if choice.get("artifact") is None:
            continue
        piece = _field(choice, "artifact", dict)
        offset = choice.get("artifact_offset")
        in_place = offset is None or as_integer(offset) == count
        has_header = piece.get("contract_version") is not None
        if not in_place or has_header != (header is None):
            raise _incomplete("A chunk is missing, repeated or out of order.")
        header = header or piece
        positions = piece.get("positions")
        if type(positions) is not PackedPositions:
            positions = _field(piece, "positions", list)
        pieces.append(positions)
        sizes += _steps(piece, len(positions))
        count += len(positions)

    if not finish_reason:
        raise _incomplete("The stream ends without a `finish_reason`.")
    artifact = read_artifact(header and {**header, "positions": join_positions(pieces)})
    if usage is None:
        raise _incomplete("The stream has no chunk with `usage`.")
    return Answer(
        artifact, join_deltas(deltas), finish_reason, _read_usage(usage), tuple(sizes)
    )


def _steps(piece: dict[str, Any], count: int) -> list[int]:
    """A hint for the parsers, so one that does not add up is ignored."""
    steps = piece.get("steps")
    if not isinstance(steps, list):
        return [count]
    sizes = [max(as_integer(step) or 0, 0) for step in steps]
    return sizes if sum(sizes) == count else [count]


def _only_choice(response: Any) -> dict[str, Any] | None:
    _check_object(response, "A response or chunk")
    choices = _field(response, "choices", list)
    if len(choices) > 1:
        raise _malformed("`choices` must hold one object.")
    if not choices:
        return None
    _check_object(choices[0], "A choice")
    return choices[0]


def _reasoning(delta: dict[str, Any]) -> str:
    # Some gateways rename the field to its older name, or send both.
    text = _field(delta, "reasoning", str)
    older = _field(delta, "reasoning_content", str)
    if text and older and text != older:
        raise _malformed("`reasoning` and `reasoning_content` differ.")
    return text or older


def _read_usage(usage: Any) -> Usage:
    _check_object(usage, "`usage`")
    prompt, completion = (_count(usage, name) for name in Usage._fields[:2])
    if usage.get("total_tokens") is None:
        return Usage(prompt, completion, prompt + completion)
    return Usage(prompt, completion, _count(usage, "total_tokens"))


def _count(parent: dict[str, Any], name: str) -> int:
    count = as_integer(parent.get(name))
    if count is None or not 0 <= count < 2**53:
        raise _malformed(f"`{name}` is not a count.")
    return count


def _check_object(value: Any, name: str) -> None:
    if not isinstance(value, dict):
        raise _malformed(f"{name} is not an object.")
    if (names := "".join(value)).isascii() and names == names.lower():
        return  # A stream comes here three times for each token.
    for key in value.keys() - _DELIVERED_FIELDS:
        # Unicode's simple case folding, as far as it can end in ASCII.
        if (folded := key.lower().replace("\u017f", "s")) in _DELIVERED_FIELDS:
            raise _malformed(f"`{folded}` is written in another case.")


def _field(parent: dict[str, Any], name: str, kind: type[T]) -> T:
    value = parent.get(name)
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise _malformed(f"`{name}` has the wrong type.")
    return value


def _malformed(detail: str) -> Finding:
    return Finding(Reason.MALFORMED_RESPONSE, detail)


def _incomplete(detail: str) -> Finding:
    return Finding(Reason.INCOMPLETE_STREAM, detail)
