# SPDX-License-Identifier: Apache-2.0
"""Makes an answer of a saved record, with what it says beside its request."""

import json
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pydantic import TypeAdapter

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.config.routers import upstream_named_in
from vllm_audit.config.settings import Config, check_name
from vllm_audit.gateway.added_fields import has_seed
from vllm_verify.samplers import SAMPLERS
from vllm_verify.saved.records import NO_RECORDED_LOGPROBS, body_of
from vllm_verify.verdicts import BadRequest, CheckFailed, Draw
from vllm_verify.wire.fields import FieldScan
from vllm_verify.wire.routes import Route
from vllm_verify.wire.stored import unwrap

_ANSWER_FIELDS = "choices", "output", "content", "delta", "events"
_TIME_FIELDS = "time", "timestamp", "created_at", "created"
# It reads ISO 8601, and Unix time in seconds or milliseconds.
_read_time = TypeAdapter(datetime).validate_python


def provider_name(text: str) -> str:
    try:
        return check_name(text)
    except ValueError as error:
        raise BadRequest(str(error)) from None


def answer_in(record: dict[str, Any], config: Config, name: str) -> AuditedAnswer:
    record = record | body_of(record)
    if not isinstance(record["request"], dict):
        raise BadRequest("`request` must be the request as it was sent.")
    record |= NO_RECORDED_LOGPROBS if config.references else {}
    provider, request = config.providers.get(name), record["request"]
    given_draw = record.get("draw") or (provider and provider.draw)
    sampler = record.get("sampler")
    draw = given_draw or ("vllm" if sampler else _draw(request))
    if sampler and (sampler not in SAMPLERS or draw != "vllm"):
        raise BadRequest(f"`sampler` is for the draw `vllm`: {', '.join(SAMPLERS)}.")
    if provider and draw == "vllm":
        sampler = sampler or provider.sampler
    if draw not in list(Draw):
        raise BadRequest("`draw` must be `contract`, `vllm` or `any`.")
    model = provider and provider.models.get(str(request.get("model")))
    response = record["response"]
    return AuditedAnswer(
        *(name, Route.of(request, response), request, response, Draw(draw)),
        model=model or record.get("model"),
        profile=record.get("profile") or (provider and provider.profile) or None,
        is_draw_fixed=bool(sampler or given_draw and not record.get("fallback")),
        signature=record.get("signature"),
        public_key=record.get("public_key"),
        time=time_of(record),
        sampler=sampler,
        reference=record.get("reference"),
        # Never the record's, which would let a file set aside a provider's evidence.
        policy=provider.policy if provider else None,
        suspects=record.get("suspects"),
    )


def _draw(request: dict[str, Any]) -> Draw:
    if request.get("inference_id") is not None:
        return Draw.CONTRACT
    is_seeded = has_seed(request) and request.get("return_token_ids")
    return Draw.VLLM if is_seeded else Draw.ANY


def is_logged_error(record: dict[str, Any]) -> bool:
    """An error beside an answer does not count, or it would hide that answer."""
    if _has_answer(record.get("response")):
        return False
    response = _as_object(record.get("response"))
    if response.get("error") or response.get("object") == "error":
        return True
    status = str(record.get("status_code") or record.get("status"))
    has_failed = len(status) == 3 and status.isdigit() and status[0] in "45"
    return has_failed or bool(record.get("error") and not record.get("response"))


def time_of(record: dict[str, Any]) -> float | None:
    """The log's own word for it, or else the response's. It is never in the future."""
    for source in record, _as_object(record["response"]):
        for value in filter(None, map(source.get, _TIME_FIELDS)):
            with suppress(ValueError, OverflowError):
                moment = _read_time(value)
                seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
                if 0 < seconds <= time.time():
                    return seconds
    return None


def upstream_of(response: Any, route: Route) -> str | None:
    """That which a router names, in any stored form of its reply."""
    try:
        whole = unwrap(response, FieldScan(), route)
    except (BadRequest, CheckFailed):  # Its verdict will say what is wrong with it.
        return None
    parts = whole if isinstance(whole, list) else [whole]
    return next(filter(None, map(upstream_named_in, parts)), None)


def _has_answer(response: Any) -> bool:
    if isinstance(response, list):
        return any(map(_has_answer, response))
    if isinstance(response, dict):
        return any(map(response.get, _ANSWER_FIELDS))
    return any(f'"{name}"' in str(response) for name in _ANSWER_FIELDS)


def _as_object(response: Any) -> dict[str, Any]:
    """The body, or a stream's first event, in any stored form."""
    if isinstance(response, list) and response:
        response = response[0]
    if isinstance(response, str):
        text = response.lstrip().removeprefix("data:").lstrip()
        with suppress(ValueError, RecursionError):
            response, _ = json.JSONDecoder().raw_decode(text)
    return response if isinstance(response, dict) else {}
