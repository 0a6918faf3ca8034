# SPDX-License-Identifier: Apache-2.0
"""Reads a line of LiteLLM's log, its StandardLoggingPayload.

Only the request and the response are taken. The rest has keys' hashes, users, headers
and addresses.
"""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError
from yarl import URL

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.config.settings import Config
from vllm_audit.gateway.added_fields import has_seed, why_uncheckable
from vllm_audit.logs.records import answer_in, provider_name
from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.routes import Route
from vllm_verify.wire.shapes import Json

PROVIDER_ERROR, NOT_GENERATED = "provider_error", "not_generated"
_CHATS = "completion", "acompletion"
_GENERATES = re.compile("completion|responses|messages|generate_content|pass_?through")
_REDACTED = [{"role": "user", "content": "redacted-by-litellm"}]
# The judge convicts nobody on a request that has a field which it cannot follow.
_UNKNOWN = "not in LiteLLM's log"


class Skipped(NamedTuple):
    """A line with no answer to check."""

    provider: str
    cause: str


class _Line(BaseModel):
    call_type: str
    status: str = "success"
    model: str
    custom_llm_provider: str | None = None
    api_base: str | None = None
    messages: Any = None
    model_parameters: Json | None = None
    sent_request: Json | None = None
    """The whole of it. examples/litellm_callback.py adds this."""
    response: Any = None
    stream: bool | None = None
    cache_hit: bool | None = None
    guardrail_information: Any = None
    time: Any = Field(default=None, alias="startTime")


def is_litellm_line(record: Json) -> bool:
    return "call_type" in record and "request" not in record


def may_lack_fields(answer: AuditedAnswer) -> bool:
    return answer.request.get("extra_body") == _UNKNOWN


def read_line(
    record: Json, config: Config, name: str | None = None
) -> AuditedAnswer | Skipped:
    try:
        line = _Line.model_validate(record)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadRequest(f"LiteLLM's `{first['loc'][0]}`: {first['msg']}.") from None
    name, request = provider_name(name or _provider_of(line, config)), _request_of(line)
    if cause := _why_skipped(line, request):
        return Skipped(name, cause)
    saved = {"request": request, "response": _response_of(line), "time": line.time}
    # LiteLLM drops a stream's artifact, and we cannot hold its copy to any promise.
    saved |= {"draw": "vllm" if has_seed(request) else "any", "fallback": "any"}
    return replace(answer_in(saved, config, name), profile=None)


def _provider_of(line: _Line, config: Config) -> str:
    """The configured one at that address, or else the host."""
    address = f"{line.api_base or ''}/"
    for name, provider in config.providers.items():
        if address.startswith(f"{provider.url}/") and not provider.upstream:
            return name
    try:
        host = URL(address).host_port_subcomponent
    except ValueError:
        host = None
    return (host or line.custom_llm_provider or "litellm")[-64:]


def _request_of(line: _Line) -> Json:
    if line.sent_request:
        request = dict(line.sent_request)
    else:
        # LiteLLM logs only OpenAI's fields, and so no penalty or template switch.
        model = line.model.removeprefix(f"{line.custom_llm_provider}/")
        request = {"model": model, "messages": line.messages, "extra_body": _UNKNOWN}
        request = (line.model_parameters or {}) | request
    if line.guardrail_information:  # They may have rewritten the answer.
        request["guardrails"] = _UNKNOWN
    # A stream is logged as one whole response.
    return {n: v for n, v in request.items() if n not in ("stream", "stream_options")}


def _response_of(line: _Line) -> Json:
    """Where a stream has no `usage`, LiteLLM logs its own estimate, and does not say
    so. For a whole response it logs zeros."""
    match line.response:
        case {"usage": {"prompt_tokens": count}} if count and not line.stream:
            return line.response
    return {name: value for name, value in line.response.items() if name != "usage"}


def _why_skipped(line: _Line, request: Json) -> str | None:
    if line.cache_hit or not _GENERATES.search(line.call_type):
        return NOT_GENERATED
    if line.status != "success":
        return PROVIDER_ERROR
    if not (line.call_type in _CHATS or line.sent_request):
        return "other_route"
    # It joins the choices of a stream into one text, and some loggers cut long fields.
    is_joined = line.stream and request.get("n") not in (None, 1)
    messages = request.get("messages")
    is_whole = isinstance(messages, list) and messages != _REDACTED
    match line.response:
        case {"choices": list()} if is_whole and not is_joined:
            return why_uncheckable(request, Route.CHAT)
    return "not_in_log"
