# SPDX-License-Identifier: Apache-2.0
"""The text of an answer, from a message or from a stream's deltas."""

from itertools import chain
from typing import NamedTuple

from vllm_verify.wire.shapes import (
    Json,
    check_object,
    column,
    malformed,
    member,
    read_count,
    typed_column,
)

# No token stands behind these, so nothing could vouch for what they hold.
UNBOUND_FIELDS = ("refusal", "function_call", "audio")
# What `unchecked` calls reasoning that an answer has had, and does not show.
HIDDEN_REASONING = "choices.message.reasoning"


class ToolCall(NamedTuple):
    name: str
    arguments: str


class Message(NamedTuple):
    """The delivered text. Absent, null and empty are the same."""

    content: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]

    def as_delta(self) -> Json:
        calls = enumerate(self.tool_calls)
        functions = [{"index": i, "function": call._asdict()} for i, call in calls]
        return self._asdict() | {"tool_calls": functions}


def join_deltas(deltas: list[Json], indexed: bool = True) -> Message:
    """Join a stream's deltas. A whole message is one delta with no call indexes."""
    names = set().union(*deltas)
    for name in names.intersection(UNBOUND_FIELDS):
        if any(value != "" for value in column(deltas, name)):
            raise malformed("The message has a field that tokens cannot produce.")
    if "reasoning_content" in names:
        reasoning = list(map(_reasoning, deltas))
    else:
        reasoning = typed_column(deltas, "reasoning", str)
    return Message(
        "".join(typed_column(deltas, "content", str)),
        "".join(reasoning),
        _join_calls(typed_column(deltas, "tool_calls", list), indexed),
    )


def _join_calls(lists: list[list[Json]], indexed: bool) -> tuple[ToolCall, ...]:
    calls: dict[int, tuple[list[str], list[str]]] = {}
    for order, call in chain.from_iterable(map(enumerate, lists)):
        check_object(call, "A tool call")
        function = member(call, "function", dict)
        index = read_count(call, "index") if indexed else order
        name, arguments = calls.setdefault(index, ([], []))
        name.append(member(function, "name", str))
        arguments.append(member(function, "arguments", str))
    return tuple(ToolCall(*map("".join, calls[index])) for index in sorted(calls))


def _reasoning(delta: Json) -> str:
    # Some gateways rename the field to its older name, or send both.
    text = member(delta, "reasoning", str)
    older = member(delta, "reasoning_content", str)
    if text and older and text != older:
        raise malformed("`reasoning` and `reasoning_content` differ.")
    return text or older
