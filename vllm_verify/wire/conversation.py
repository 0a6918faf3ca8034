# SPDX-License-Identifier: Apache-2.0
"""Any stored request and response in the shape of a chat, to show them. It checks
nothing, and reads as much of a broken one as it can."""

from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

from vllm_verify.verdicts import BadRequest, CheckFailed
from vllm_verify.wire.bare import with_flat_content
from vllm_verify.wire.chat_requests import request_as_chat
from vllm_verify.wire.fields import FieldScan
from vllm_verify.wire.message import Message, join_deltas
from vllm_verify.wire.reshaping import messages, responses
from vllm_verify.wire.reshaping.completions import completion_as_chat
from vllm_verify.wire.routes import Route
from vllm_verify.wire.shapes import Json, member, read_count
from vllm_verify.wire.stored import unwrap


class Conversation(NamedTuple):
    request: Json
    """A chat request. Its `messages` are a list of objects, and so are its `tools`.
    What those hold is as the app wrote it, and may be of any type."""
    answers: list[Message]
    """One for each choice. None, if the response cannot be read."""


def as_conversation(
    request: Json, response: Any, route: Route | None = None
) -> Conversation:
    route = route or Route.of(request, response)
    answers = []
    with suppress(CheckFailed, BadRequest):
        answers = _answers(response, route)
    with suppress(BadRequest):
        request = request_as_chat(route, request)
    if route is Route.COMPLETIONS:
        turns = [{"role": "user", "content": t} for t in _texts(request.get("prompt"))]
        request = request | {"messages": turns}
    lists = {name: _objects(request.get(name)) for name in ("messages", "tools")}
    return Conversation(request | lists, answers)


def _texts(prompt: Any) -> list[str]:
    """It may be one prompt or several, and each of them text or token ids."""
    is_one = not isinstance(prompt, list) or all(type(each) is int for each in prompt)
    return [
        f"(Token ids: {', '.join(map(str, each))})" if type(each) is list else str(each)
        for each in ([prompt] if is_one else prompt)
    ]


def _answers(response: Any, route: Route) -> list[Message]:
    scan = FieldScan()
    response = unwrap(response, scan, route)
    is_stream = isinstance(response, list)
    if route is Route.MESSAGES:
        whole = messages.join_events(response, scan) if is_stream else response
        blocks = member(scan.copy_of(whole, "The response"), "content", list)
        return [messages.message_of(blocks, scan)] if blocks else []
    if route is Route.RESPONSES:
        response = responses.response_as_chat(response, scan)
    elif route is Route.COMPLETIONS:
        response = completion_as_chat(response, scan)
    deltas = defaultdict(list)
    for chunk in _objects(response if is_stream else [response]):
        for choice in _objects(chunk.get("choices")):
            index = read_count(choice, "index") if choice.get("index") else 0
            delta = member(choice, "delta" if is_stream else "message", dict)
            deltas[index].append(with_flat_content(delta | {"refusal": None}))
    return [join_deltas(deltas[index], is_stream) for index in sorted(deltas)]


def _objects(values: Any) -> list[Json]:
    listed = values if isinstance(values, list) else ()
    return [value for value in listed if isinstance(value, dict)]
