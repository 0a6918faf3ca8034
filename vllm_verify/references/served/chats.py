# SPDX-License-Identifier: Apache-2.0
"""What of a request makes its prompt, in the form that /tokenize takes."""

from typing import Any

from vllm_verify.verdicts import BadRequest, Finding, Reason
from vllm_verify.wire.routes import Route

Json = dict[str, Any]

_TEMPLATE_FIELDS = (
    *("tools", "documents", "chat_template", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
    *("reasoning_effort", "response_format"),
)
# These make a prompt that token ids cannot carry, or that only the server knows.
_BEYOND_IDS = (
    *("prompt_embeds", "suffix", "truncate_prompt_tokens"),
    *("previous_response_id", "previous_input_messages", "conversation"),
)
_TEXT_PARTS = "text", "input_text", "output_text", "refusal", "thinking"


def cannot_follow(what: str) -> Finding:
    return Finding(
        Reason.LIMIT_EXCEEDED, f"A reference cannot score a prompt with {what}."
    )


def prompt_fields(route: Route, request: Json) -> Json:
    """`messages` and what the template takes, or a `prompt` of text or of ids."""
    for name in _BEYOND_IDS:
        if request.get(name) is not None:
            raise cannot_follow(f"`{name}`")
    if route is Route.COMPLETIONS:
        adds = request.get("add_special_tokens") is not False
        return {
            "prompt": _one_prompt(request.get("prompt")),
            "add_special_tokens": adds,
        }
    if route is Route.RESPONSES:
        request = _as_chat(request)
    messages = _objects(request.get("messages"), "messages")
    if not messages:
        raise BadRequest("The request has no messages.")
    for message in messages:
        _check_text_only(message.get("content"))
    given = {n: request[n] for n in _TEMPLATE_FIELDS if request.get(n) is not None}
    return {"messages": messages, **given}


def _one_prompt(prompt: Any) -> str | list[int]:
    if isinstance(prompt, list) and len(prompt) == 1 and type(prompt[0]) is not int:
        (prompt,) = prompt
    is_ids = isinstance(prompt, list) and all(
        type(token) is int and 0 <= token < 2**31 for token in prompt
    )
    if not (is_ids or isinstance(prompt, str)):
        raise BadRequest("`prompt` must be one text, or one list of token ids.")
    return prompt


def _objects(value: Any, name: str) -> list[Json]:
    if not (isinstance(value, list) and all(isinstance(v, dict) for v in value)):
        raise BadRequest(f"`{name}` must be a list of objects.")
    return value


def _check_text_only(content: Any) -> None:
    # Before /tokenize sees it, which would fetch what a part links to.
    for part in content if isinstance(content, list) else ():
        is_text = isinstance(part, str) or (
            isinstance(part, dict)
            and part.get("type") in _TEXT_PARTS
            and "uuid" not in part
        )
        if not is_text:
            raise cannot_follow("images, audio or files")


def _as_chat(request: Json) -> Json:
    """A request of /v1/responses."""
    items = request.get("input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    instructions = request.get("instructions")
    messages: list[Json] = []
    if instructions:
        messages.append({"role": "system", "content": instructions})
    for item in _objects(items, "input"):
        _add_item(item, messages)
    reasoning = request.get("reasoning")
    tools = _objects(request.get("tools") or [], "tools")
    return {
        "messages": messages,
        "tools": list(map(_as_chat_tool, tools)) or None,
        "chat_template_kwargs": request.get("chat_template_kwargs"),
        "reasoning_effort": isinstance(reasoning, dict)
        and reasoning.get("effort")
        or None,
    }


def _add_item(item: Json, messages: list[Json]) -> None:
    match item.get("type"):
        case None | "message":
            content = _as_chat_content(item.get("content"))
            messages.append({"role": item.get("role"), "content": content})
        case "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            function = {name: item.get(name) for name in ("name", "arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        case "function_call_output":
            result = {
                "content": _as_chat_content(item.get("output")),
                "tool_call_id": item.get("call_id"),
            }
            messages.append({"role": "tool", **result})
        case _:
            raise cannot_follow("an `input` item that is no message or function call")


def _as_chat_content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return [
        {"type": "text", "text": part.get("text")}
        if part.get("type") in ("input_text", "output_text")
        else part
        for part in _objects(content, "content")
    ]


def _as_chat_tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        raise cannot_follow("a tool that is no function")
    function = {name: value for name, value in tool.items() if name != "type"}
    return {"type": "function", "function": function}
