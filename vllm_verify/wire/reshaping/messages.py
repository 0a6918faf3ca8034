# SPDX-License-Identifier: Apache-2.0
"""Anthropic's /v1/messages, whose answer is a list of blocks."""

import json
from collections import defaultdict
from typing import Any

from vllm_verify.wire.choices import incomplete
from vllm_verify.wire.fields import FieldScan
from vllm_verify.wire.message import HIDDEN_REASONING, Message, ToolCall
from vllm_verify.wire.shapes import Json, malformed, member, read_count

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
}
_CACHED = "cache_read_input_tokens", "cache_creation_input_tokens"
# What a block of each type is known to hold.
_FIELDS = {
    "text": {"text"},
    "thinking": {"thinking", "signature"},
    "redacted_thinking": {"data"},
    "tool_use": {"id", "name", "input", "caller"},
}
# For each type of delta: the type of its block, and the field that it adds to.
_DELTAS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("thinking", "signature"),
    "input_json_delta": ("tool_use", "partial_json"),
}


def message_as_chat(response: Any, scan: FieldScan) -> Any:
    is_stream = isinstance(response, list)
    if is_stream:
        whole = join_events(response, scan)
        if whole.pop("type", None) != "message_stop":
            raise incomplete("The stream does not end with `message_stop`.")
    else:
        whole = scan.copy_of(response, "The response")
        if whole.get("type") not in (None, "message"):
            scan.anomalies.append("`type` is not `message`.")
    if whole.get("error") is not None:
        scan.anomalies.append("The response has an `error`.")
    if not (reason := member(whole, "stop_reason", str)):
        raise (incomplete if is_stream else malformed)("It has no `stop_reason`.")
    scan.unchecked.update(("id", "content.order"))

    message = message_of(member(whole, "content", list), scan)
    delta = message.as_delta() | {"role": whole.get("role")}
    choice = {
        "delta" if is_stream else "message": delta,
        "finish_reason": _FINISH_REASONS.get(reason, reason),
    }
    chat = {"model": whole.get("model"), "choices": [choice]}
    if whole.get("usage") is not None:
        chat["usage"] = _usage(scan.copy_of(whole["usage"], "`usage`"))
    return [chat] if is_stream else chat


def message_of(blocks: list[Any], scan: FieldScan) -> Message:
    texts, calls = defaultdict(list), []
    for value in blocks:
        block = scan.copy_of(value, "A block of `content`")
        if (kind := member(block, "type", str)) not in _FIELDS:
            scan.anomalies.append("`content` has a block that no tokens explain.")
            continue
        scan.add_others(block, {"type", *_FIELDS[kind]}, "content")
        if kind == "tool_use":
            scan.unchecked.add("choices.message.tool_calls.id")
            calls.append(ToolCall(member(block, "name", str), _arguments(block)))
        elif kind != "redacted_thinking" and (text := member(block, kind, str)):
            texts[kind].append(text)
        elif block.get("data") or block.get("signature"):
            scan.unchecked.add(HIDDEN_REASONING)
    return Message("".join(texts["text"]), "".join(texts["thinking"]), tuple(calls))


def join_events(events: list[Any], scan: FieldScan) -> Json:
    """The message, as Anthropic's client puts it together. Its `type` is that of the
    last event."""
    whole: Json = {}
    blocks: list[Json] = []
    added: dict[tuple[int, str], list[str]] = defaultdict(list)
    last = None
    for value in events:
        event = scan.copy_of(value, "An event")
        if (kind := member(event, "type", str)) == "ping":
            continue
        if last == "message_stop" or (kind == "message_start") != (last is None):
            scan.anomalies.append("The stream's events are out of turn.")
        if last == "message_stop":
            break
        match last := kind:
            case "message_start":
                whole = scan.copy_of(event.get("message"), "`message`")
                first = member(whole, "content", list)
                blocks += (scan.copy_of(block, "A block") for block in first)
            case "content_block_start":
                if read_count(event, "index") != len(blocks):
                    raise malformed("A block's `index` is out of turn.")
                blocks.append(scan.copy_of(event.get("content_block"), "A block"))
            case "content_block_delta":
                _add_delta(event, blocks, added, scan)
            case "message_delta":
                delta = scan.copy_of(event.get("delta"), "`delta`")
                usage = member(whole, "usage", dict) | _given(event, "usage", scan)
                whole["stop_reason"] = delta.get("stop_reason")
                whole["usage"] = usage or None
            case "content_block_stop" | "message_stop":
                pass
            case _:
                scan.anomalies.append("The stream has an event that no tokens explain.")
    for (index, name), texts in added.items():
        block, text = blocks[index], "".join(texts)
        if name != "partial_json":
            block[name] = member(block, name, str) + text
        elif text:
            if block.get("input"):
                scan.anomalies.append("A tool call has two inputs.")
            block["input"] = _Streamed(text)
    return whole | {"type": last, "content": blocks}


class _Streamed(str):
    """The input of a call as its deltas spell it, which may be cut short."""


def _add_delta(
    event: Json,
    blocks: list[Json],
    added: dict[tuple[int, str], list[str]],
    scan: FieldScan,
) -> None:
    if (index := read_count(event, "index")) >= len(blocks):
        raise malformed("A delta is for a block that has not begun.")
    delta = scan.copy_of(event.get("delta"), "`delta`")
    kind, name = _DELTAS.get(member(delta, "type", str), (None, ""))
    if kind is None or kind != blocks[index].get("type"):
        scan.anomalies.append("The stream has a delta that no tokens explain.")
    else:
        added[index, name].append(member(delta, name, str))


def _given(parent: Json, name: str, scan: FieldScan) -> Json:
    fields = scan.copy_of(member(parent, name, dict), f"`{name}`")
    return {key: value for key, value in fields.items() if value is not None}


def _arguments(block: Json) -> str:
    if isinstance(block.get("input"), _Streamed):
        return str(block["input"])
    return json.dumps(member(block, "input", dict), ensure_ascii=False)


def _usage(usage: Json) -> Json:
    """`input_tokens` leaves out those that went into the cache, or came from it."""
    cached = (read_count(usage, name) for name in _CACHED if usage.get(name))
    return {
        "prompt_tokens": read_count(usage, "input_tokens") + sum(cached),
        "completion_tokens": read_count(usage, "output_tokens"),
    }
