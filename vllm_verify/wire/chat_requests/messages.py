# SPDX-License-Identifier: Apache-2.0
"""A request of Anthropic's /v1/messages, as stock vLLM understands it."""

import json
from collections.abc import Iterator

from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.chat_requests.parts import image_part, objects, tool_call
from vllm_verify.wire.shapes import Json

_SHARED = (
    *("model", "max_tokens", "stream", "temperature", "top_p", "top_k"),
    *("min_tokens", "chat_template_kwargs"),
)
# Claude Code starts its system prompt with this line, which vLLM keeps from the model.
_BILLING_HEADER = "x-anthropic-billing-header"


def messages_as_chat(request: Json) -> Json:
    system = request.get("system") or ""
    if isinstance(system, str):
        messages = [{"role": "system", "content": system}] if system else []
    else:
        messages = list(_system_turn(objects(system, "system")))
    for message in objects(request.get("messages"), "messages"):
        messages += _turns(message)
    tools = objects(request.get("tools") or [], "tools")
    chat = {name: request.get(name) for name in _SHARED} | {
        "messages": messages,
        "tools": list(map(_tool, tools)) or None,
        "stop": request.get("stop_sequences"),
        **_settings(request),
    }
    return {name: value for name, value in chat.items() if value is not None}


def _settings(request: Json) -> Json:
    found: Json = {}
    match request.get("output_config"):
        case {"format": {"schema": schema}} if schema:
            named = {"name": "json_schema", "schema": schema}
            found["response_format"] = {"type": "json_schema", "json_schema": named}
    match request.get("output_config"):
        case {"effort": effort}:
            found["reasoning_effort"] = effort
    match request.get("thinking"):
        case {"type": "enabled", "budget_tokens": budget}:
            found["thinking_token_budget"] = budget
        case {"type": "disabled" | "between_tools"}:
            found["reasoning_effort"] = "none"
    match request.get("tool_choice"):
        case {"type": "tool", "name": name}:
            found["tool_choice"] = {"type": "function", "function": {"name": name}}
        case {"type": kind}:
            found["tool_choice"] = "required" if kind == "any" else kind
    return found


def _system_turn(blocks: list[Json]) -> Iterator[Json]:
    texts = (_text(block, "text") for block in blocks if block.get("type") == "text")
    if text := "".join(t for t in texts if not t.startswith(_BILLING_HEADER)):
        yield {"role": "system", "content": text}
    if others := [block for block in blocks if block.get("type") != "text"]:
        yield {"role": "system", "content": others}


def _turns(message: Json) -> Iterator[Json]:
    """Each result of a tool is a turn of its own, before what else the user says."""
    role, content = message.get("role"), message.get("content")
    if isinstance(content, str):
        if role != "system":
            yield {"role": role, "content": content}
            return
        content = [{"type": "text", "text": content}]
    if role == "system":
        yield from _system_turn(objects(content, "content"))
        return
    turn: Json = {"role": role}
    parts = []
    for block in objects(content, "content"):
        match block.get("type"):
            case "thinking":
                turn["reasoning"] = turn.get("reasoning", "") + _text(block, "thinking")
            case "tool_use":
                arguments = json.dumps(block.get("input") or {})
                call = tool_call(block.get("id"), block.get("name"), arguments)
                turn.setdefault("tool_calls", []).append(call)
            case "tool_result" if role == "user":
                yield from _result_turns(block)
            case "redacted_thinking":
                pass
            case kind if kind != "text" or _text(block, "text"):
                parts.append(_part(block))
    if parts:
        is_plain = len(parts) == 1 and parts[0].get("type") == "text"
        turn["content"] = parts[0]["text"] if is_plain else parts
    if parts or role != "user":
        yield turn


def _result_turns(block: Json) -> Iterator[Json]:
    content, others = block.get("content") or "", []
    if not isinstance(content, str):
        parts = list(map(_part, objects(content, "content")))
        content = "\n".join(p["text"] for p in parts if p.get("type") == "text")
        others = [part for part in parts if part.get("type") != "text"]
    call_id = block.get("tool_use_id") or ""
    yield {"role": "tool", "tool_call_id": call_id, "content": content}
    if others:
        yield {"role": "user", "content": others}


def _part(block: Json) -> Json:
    match block:
        case {"type": "text"}:
            return {"type": "text", "text": _text(block, "text")}
        case {"type": "image", "source": {"type": "url", "url": url}}:
            return image_part(url)
        case {"type": "image", "source": {"data": data} as source}:
            kind = source.get("media_type", "image/jpeg")
            return image_part(f"data:{kind};base64,{data}")
    return block


def _tool(tool: Json) -> Json:
    """Anthropic's own tools have no schema, and stay as they are."""
    if not isinstance(schema := tool.get("input_schema"), dict):
        return tool
    function = {
        "name": tool.get("name"),
        "description": tool.get("description"),
        "parameters": schema | {"type": schema.get("type", "object")},
    }
    options = {
        n: tool[n] for n in ("strict", "defer_loading") if tool.get(n) is not None
    }
    return {"type": "function", "function": function | options}


def _text(block: Json, name: str) -> str:
    if not isinstance(text := block.get(name) or "", str):
        raise BadRequest(f"A block's `{name}` must be a string.")
    return text
