# SPDX-License-Identifier: Apache-2.0
"""The parts of a request, beside its sampling values, that shape an answer."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel

from vllm_verify.wire.chat_requests import request_as_chat
from vllm_verify.wire.request import read_fields
from vllm_verify.wire.routes import Route

_OLD_GRAMMARS = "json", "regex", "choice", "grammar"


class Constraints(BaseModel):
    stop: list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    min_tokens: int = 0
    logit_bias: dict[int, float] = {}
    allowed_token_ids: list[int] = []
    bad_words: list[str] = []
    thinking_token_budget: int | None = None
    include_reasoning: bool = True
    structured_outputs: dict[str, Any] = {}
    """In vLLM's form, whichever field of the request asked for the grammar."""
    uses_tools: bool = False
    tools: dict[str, Any] = {}
    """The schema of each one's arguments, by its name."""
    earlier_calls: int = 0
    """How many the chat has had."""
    tool_choice: Any = None

    @classmethod
    def of(cls, request: Mapping[str, Any], route: Route = Route.CHAT) -> Self:
        if route is Route.MESSAGES:
            request = request_as_chat(route, dict(request))
        fields = {name: value for name, value in request.items() if value is not None}
        if isinstance(fields.get("stop"), str):
            fields["stop"] = [fields["stop"]]
        fields["uses_tools"] = bool(fields.get("tools") or fields.get("functions"))
        fields["tools"] = dict(_schemas_of(fields.get("tools")))
        fields["earlier_calls"] = _count_calls(fields.get("messages"))
        fields["structured_outputs"] = _grammar_of(fields)
        return read_fields(cls, fields)


def _count_calls(turns: Any) -> int:
    listed = turns if isinstance(turns, list) else ()
    return sum(isinstance(turn, dict) and turn.get("role") == "tool" for turn in listed)


def _schemas_of(tools: Any) -> Iterator[tuple[str, Any]]:
    for tool in tools if isinstance(tools, list) else ():
        match tool:
            case {"function": {"name": str(name)} as own} | (
                {"name": str(name)} as own
            ):
                yield name, own.get("parameters")


def _grammar_of(fields: dict[str, Any]) -> Any:
    if fields.get("tool_choice") not in (None, "auto", "none"):
        return {"tool_choice": fields["tool_choice"]}
    text = fields.get("text")
    form = text.get("format") if isinstance(text, dict) else None
    form = fields.get("response_format") or form
    if isinstance(form, dict) and form.get("type") != "text":
        return {"json" if str(form.get("type")).startswith("json") else "other": form}
    older = {
        name: fields[f"guided_{name}"]
        for name in _OLD_GRAMMARS
        if f"guided_{name}" in fields
    }
    return fields.get("structured_outputs") or older
