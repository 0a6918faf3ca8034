# SPDX-License-Identifier: Apache-2.0
"""What of a request makes its prompt, in the form that /tokenize takes."""

from typing import Any

from vllm_verify.verdicts import BadRequest, CheckFailed, Reason
from vllm_verify.wire.chat_requests import request_as_chat
from vllm_verify.wire.chat_requests.parts import objects
from vllm_verify.wire.routes import Route
from vllm_verify.wire.shapes import Json
from vllm_verify.wire.thinking import with_switch_taken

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
RENDER_SERVER = (
    "Run `vllm launch render MODEL`, which needs no GPU and no weights, and give its "
    "URL as --tokenizer. Or use a reference that runs vLLM or SGLang."
)
_TEXT_PARTS = "text", "input_text", "output_text", "refusal", "thinking"


def cannot_follow(what: str) -> CheckFailed:
    return CheckFailed(
        Reason.LIMIT_EXCEEDED, f"A reference cannot score a prompt with {what}."
    )


def prompt_fields(route: Route, request: Json) -> Json:
    """`messages` and what the template takes, or a `prompt` of text or of ids."""
    for name in _BEYOND_IDS:
        if request.get(name) is not None:
            raise cannot_follow(f"`{name}`")
    if route is Route.COMPLETIONS:
        adds = request.get("add_special_tokens") is not False
        prompt = _one_prompt(request.get("prompt"))
        return {"prompt": prompt, "add_special_tokens": adds}
    request = request_as_chat(route, with_switch_taken(request))
    tools = objects(request.get("tools") or [], "tools")
    if any(tool.get("type", "function") != "function" for tool in tools):
        raise cannot_follow("a tool that is no function")
    messages = objects(request.get("messages"), "messages")
    if not messages:
        raise BadRequest("The request has no messages.")
    for message in messages:
        _check_text_only(message.get("content"))
    given = {n: request[n] for n in _TEMPLATE_FIELDS if request.get(n) is not None}
    return {"messages": messages, **given}


def with_other_chat(fields: Json, chat: Json) -> Json:
    own = "tools", "documents", "continue_final_message"
    both = {name: value for name, value in fields.items() if name not in own} | chat
    return {name: value for name, value in both.items() if value is not None}


def with_one_system_turn(fields: Json, separator: str = "") -> Json:
    turns = fields["messages"]
    own = (turn.get("content") for turn in turns if turn["role"] == "system")
    text = separator.join(filter(None, ("\n".join(texts_of(each)) for each in own)))
    first = [{"role": "system", "content": text}] if text else []
    return fields | {"messages": first + [t for t in turns if t["role"] != "system"]}


def texts_of(content: Any) -> list[str]:
    parts = content if isinstance(content, list) else [content] * bool(content)
    return [p if isinstance(p, str) else p.get("text", p.get(p["type"])) for p in parts]


def _one_prompt(prompt: Any) -> str | list[int]:
    if isinstance(prompt, list) and len(prompt) == 1 and type(prompt[0]) is not int:
        (prompt,) = prompt
    is_ids = isinstance(prompt, list) and all(
        type(token) is int and 0 <= token < 2**31 for token in prompt
    )
    if not (is_ids or isinstance(prompt, str)):
        raise BadRequest("`prompt` must be one text, or one list of token ids.")
    return prompt


def _check_text_only(content: Any) -> None:
    # Before /tokenize sees it, which would fetch what a part links to.
    for part in content if isinstance(content, list) else ():
        is_text = isinstance(part, str) or (
            isinstance(part, dict)
            and part.get("type") in _TEXT_PARTS
            and "uuid" not in part
        )
        if not is_text:
            raise cannot_follow("images, audio, files or another part that is no text")
