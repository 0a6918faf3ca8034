# SPDX-License-Identifier: Apache-2.0
"""A request of /v1/responses."""

from typing import Any

from vllm_verify.wire.chat_requests.parts import image_part, objects, tool_call
from vllm_verify.wire.shapes import Json


def responses_as_chat(request: Json) -> Json:
    items = request.get("input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    instructions = request.get("instructions")
    messages: list[Json] = []
    if instructions:
        messages.append({"role": "system", "content": instructions})
    for item in objects(items, "input"):
        _add_item(item, messages)
    reasoning = request.get("reasoning")
    tools = objects(request.get("tools") or [], "tools")
    return {
        "model": request.get("model"),
        "messages": messages,
        "tools": list(map(_tool, tools)) or None,
        "chat_template_kwargs": request.get("chat_template_kwargs"),
        "reasoning_effort": isinstance(reasoning, dict)
        and reasoning.get("effort")
        or None,
    }


def _add_item(item: Json, messages: list[Json]) -> None:
    match item.get("type"):
        case None | "message":
            content = _content(item.get("content"))
            messages.append({"role": item.get("role"), "content": content})
        case "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            call = tool_call(*map(item.get, ("call_id", "name", "arguments")))
            messages[-1].setdefault("tool_calls", []).append(call)
        case "function_call_output":
            result = {
                "content": _content(item.get("output")),
                "tool_call_id": item.get("call_id"),
            }
            messages.append({"role": "tool", **result})
        case _:
            messages.append({"role": "assistant", "content": [item]})


def _content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return list(map(_part, objects(content, "content")))


def _part(part: Json) -> Json:
    if part.get("type") in ("input_text", "output_text"):
        return {"type": "text", "text": part.get("text")}
    if part.get("type") == "input_image":
        return image_part(part.get("image_url"))
    return part


def _tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        return tool
    function = {name: value for name, value in tool.items() if name != "type"}
    return {"type": "function", "function": function}
