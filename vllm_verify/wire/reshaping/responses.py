# SPDX-License-Identifier: Apache-2.0
"""/v1/responses, whose answer is a list of items, and whose stream ends with it."""

from collections import defaultdict
from typing import Any

from vllm_verify.wire.choices import incomplete
from vllm_verify.wire.events import EVENT_PREFIX
from vllm_verify.wire.fields import FieldScan
from vllm_verify.wire.message import Message, ToolCall
from vllm_verify.wire.shapes import Json, member, read_count

_ENDINGS = "response.completed", "response.incomplete"
_FINISH_REASONS = {"completed": "stop", "incomplete": "length", "cancelled": "abort"}
_USAGE = {
    "input_tokens": "prompt_tokens",
    "output_tokens": "completion_tokens",
    "total_tokens": "total_tokens",
    "input_tokens_details": "prompt_tokens_details",
    "output_tokens_details": "completion_tokens_details",
}
# What an item or a part of each type is known to hold.
_FIELDS = {
    "message": "role content phase",
    "reasoning": "content",
    "function_call": "name arguments call_id parsed_arguments",
    "output_text": "text logprobs parsed",
    "reasoning_text": "text",
}
_LABELS = "type", "id", "status"
_PARTS = {"message": "output_text", "reasoning": "reasoning_text"}


def response_as_chat(response: Any, scan: FieldScan) -> Any:
    events = None
    if isinstance(response, list):
        events = [scan.copy_of(event, "An event") for event in response]
        if not events or events[-1].get("type") not in _ENDINGS:
            raise incomplete("The stream does not end with its response.")
        response = events.pop().get("response")
    response = scan.copy_of(response, "The response")
    message = message_of(member(response, "output", list), scan)
    if events is not None:
        _check_events(events, message, scan)
    if response.get("error") is not None:
        scan.anomalies.append("The response has an `error`.")
    if response.get("output_text") not in (None, message.content):
        scan.anomalies.append("`output_text` is not the text of `output`.")
    # The other fields repeat the request.
    scan.unchecked.update(("echoed_request", "output.id", "output.order"))

    status = member(response, "status", str)
    choice = {
        "message" if events is None else "delta": message.as_delta(),
        "finish_reason": _FINISH_REASONS.get(status, status and f"status {status}"),
        "artifact": response.get("artifact"),
    }
    chat = {"model": response.get("model"), "choices": [choice]}
    if response.get("usage") is not None:
        usage = scan.copy_of(response["usage"], "`usage`")
        chat["usage"] = {ours: usage.get(theirs) for theirs, ours in _USAGE.items()}
    return chat if events is None else [chat]


def message_of(items: list[Any], scan: FieldScan) -> Message:
    texts, calls = defaultdict(list), []
    for value in items:
        item, kind = _known(value, scan, "function_call", *_PARTS)
        if item.get("role") not in (None, "assistant"):
            scan.anomalies.append("A message has another `role` than `assistant`.")
        if kind == "function_call":
            calls.append(ToolCall(*(member(item, n, str) for n in ToolCall._fields)))
        elif kind:
            for part in member(item, "content", list):
                part, _ = _known(part, scan, _PARTS[kind])
                texts[kind].append(member(part, "text", str))
    return Message("".join(texts["message"]), "".join(texts["reasoning"]), tuple(calls))


def _known(value: Any, scan: FieldScan, *kinds: str) -> tuple[Json, str]:
    item = scan.copy_of(value, "An item of `output`")
    if (kind := member(item, "type", str)) not in kinds:
        scan.anomalies.append("`output` has an item or a part that no tokens explain.")
        return {}, ""
    scan.add_others(item, {*_LABELS, *_FIELDS[kind].split()}, "output")
    if item.get("logprobs") not in (None, []):
        scan.unchecked.add("output.logprobs")
    return item, kind


def _check_events(events: list[Json], message: Message, scan: FieldScan) -> None:
    """A client may build the answer from any one kind of event."""
    said: dict[str, list[str]] = defaultdict(list)
    items: dict[str, list[Any]] = defaultdict(list)
    arguments: dict[int, list[str]] = defaultdict(list)
    for event in events:
        match kind := member(event, "type", str).removeprefix(EVENT_PREFIX):
            case "created" | "in_progress":
                items["first"] += member(
                    member(event, "response", dict), "output", list
                )
            case "output_item.added" | "output_item.done":
                items[kind].append(event.get("item"))
            case "output_text.delta" | "reasoning_text.delta":
                said[kind].append(member(event, "delta", str))
            case "output_text.done" | "reasoning_text.done":
                said[kind].append(member(event, "text", str))
            case "function_call_arguments.delta":
                index = read_count(event, "output_index")
                arguments[index].append(member(event, "delta", str))
            case "function_call_arguments.done":
                said[kind].append(member(event, "arguments", str))
            case "content_part.added" | "reasoning_part.added":
                said["part.added"].append(_text_of_part(event, scan)[0])
            case "content_part.done" | "reasoning_part.done":
                text, part_type = _text_of_part(event, scan)
                said[f"{part_type}.part"].append(text)
            case _:
                scan.anomalies.append("The stream has an event that no tokens explain.")

    calls = message.tool_calls
    texts = {"output_text": message.content, "reasoning_text": message.reasoning}
    expected = {
        f"{name}.{suffix}": text
        for name, text in texts.items()
        for suffix in ("delta", "done", "part")
    }
    expected["function_call_arguments.done"] = "".join(call.arguments for call in calls)
    opened = Message("", "", tuple(ToolCall(call.name, "") for call in calls))
    streamed = ("".join(arguments[index]) for index in sorted(arguments))
    if (
        any("".join(said[k]) != expected.get(k, "") for k in {*said, *expected})
        or list(filter(None, streamed)) != [c.arguments for c in calls if c.arguments]
        or items["first"]
        or message_of(items["output_item.added"], scan) != opened
        or message_of(items["output_item.done"], scan) != message
    ):
        scan.anomalies.append("The stream's events do not add up to its response.")


def _text_of_part(event: Json, scan: FieldScan) -> tuple[str, str]:
    part, kind = _known(event.get("part"), scan, *_PARTS.values())
    return member(part, "text", str), kind
