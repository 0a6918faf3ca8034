# SPDX-License-Identifier: Apache-2.0
"""A stored request and its answer, as who said what. Either may have any shape."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.answers.bulk import without_logprobs
from vllm_verify.verdicts import BadRequest, CheckFailed
from vllm_verify.wire.conversation import as_conversation
from vllm_verify.wire.fields import FieldScan
from vllm_verify.wire.message import Message
from vllm_verify.wire.shapes import Json
from vllm_verify.wire.stored import Reshaped, unwrap

# Not SVG, which is a document.
_INLINE_IMAGE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[A-Za-z0-9+/=]+")


class Part(NamedTuple):
    kind: Literal["text", "reasoning", "refusal", "call", "image", "link", "other"]
    """An `image` holds its own bytes. A `link` is the address of one."""
    text: str
    name: str = ""


class Turn(NamedTuple):
    role: str
    parts: list[Part]
    call: Part | None = None
    """The one whose result it is."""


class Tool(NamedTuple):
    name: str
    description: str
    parameters: str


class Transcript(NamedTuple):
    tools: list[Tool]
    turns: list[Turn]
    replies: list[list[Part]]
    """One for each choice. Empty if the response cannot be read."""
    chunks: list[Json]
    """The response in its route's own shape. A whole one is one chunk."""

    @classmethod
    def of(cls, sample: AuditedAnswer) -> "Transcript":
        response, chunks = without_logprobs(sample.response), []
        with suppress(CheckFailed, BadRequest):
            decoded = unwrap(response, scan := FieldScan(), sample.route)
            response, chunks = Reshaped(decoded, scan), _chunks(decoded)
        request, answers = as_conversation(sample.request, response, sample.route)
        tools, turns = map(_tool, request["tools"]), _turns(request["messages"])
        own = cls(list(tools), list(turns), list(map(_reply, answers)), chunks)
        for index, reply in enumerate(own.replies):
            said = (p.get("message") or p.get("delta") for p in own.pieces(index))
            if refusal := "".join(as_text(m.get("refusal")) for m in objects([*said])):
                reply.append(Part("refusal", refusal))
        return own

    def pieces(self, index: int) -> Iterator[Json]:
        """Of one choice."""
        for chunk in self.chunks:
            for piece in objects(chunk.get("choices", chunk)):
                if (piece.get("index") or 0) == index:
                    yield piece

    @property
    def usage(self) -> dict[str, int]:
        """The last value of each count."""
        usages = (u for chunk in self.chunks for u in objects(chunk.get("usage")))
        return {n: v for usage in usages for n, v in usage.items() if type(v) is int}

    @property
    def response_id(self) -> str:
        ids = (chunk["id"] for chunk in self.chunks if chunk.get("id"))
        return as_text(next(ids, ""))

    @property
    def question(self) -> str:
        """The last thing that the user wrote."""
        said = [turn for turn in self.turns if turn.role == "user"] or self.turns
        texts = [p.text for turn in said for p in turn.parts if p.kind == "text"]
        return texts[-1] if texts else ""


def objects(value: Any) -> list[Json]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        return "(nested too deeply to show)"


def _chunks(response: Any) -> list[Json]:
    """An event of /v1/responses or /v1/messages may hold the response."""
    chunks = objects(response)
    return objects([c.get("response") or c.get("message") or c for c in chunks])


def _tool(tool: Json) -> Tool:
    (own, *_) = *objects(tool.get("function")), tool
    return Tool(
        as_text(own.get("name") or tool.get("type")),
        as_text(own.get("description")),
        as_text(own.get("parameters")),
    )


def _turns(messages: list[Json]) -> Iterator[Turn]:
    calls: dict[str, Part] = {}
    for message in messages:
        parts = []
        if thought := message.get("reasoning") or message.get("reasoning_content"):
            parts.append(Part("reasoning", as_text(thought)))
        content = message.get("content")
        if isinstance(content, list) and objects(content) == content:
            parts += map(_part, content)
        elif content not in (None, ""):
            parts.append(Part("text", as_text(content)))
        if refusal := message.get("refusal"):
            parts.append(Part("refusal", as_text(refusal)))
        for call in objects(message.get("tool_calls")):
            (own, *_) = *objects(call.get("function")), call
            part = Part("call", as_text(own.get("arguments")), as_text(own.get("name")))
            calls[as_text(call.get("id"))] = part
            parts.append(part)
        if not parts and "content" not in message:
            parts.append(Part("other", as_text(message), as_text(message.get("type"))))
        answers = message.get("tool_call_id")
        made = calls.get(as_text(answers)) if answers else None
        yield Turn(as_text(message.get("role")), parts, made)


def _part(part: Json) -> Part:
    if isinstance(text := part.get("text"), str):
        return Part("text", text)
    if isinstance(refusal := part.get("refusal"), str):
        return Part("refusal", refusal)
    image = part.get("image_url")
    if isinstance(url := image.get("url") if isinstance(image, dict) else image, str):
        return Part("image" if _INLINE_IMAGE.fullmatch(url) else "link", url)
    return Part("other", as_text(part), as_text(part.get("type")))


def _reply(message: Message) -> list[Part]:
    parts = [Part("reasoning", message.reasoning), Part("text", message.content)]
    parts += (Part("call", call.arguments, call.name) for call in message.tool_calls)
    return [part for part in parts if part.text or part.name]
