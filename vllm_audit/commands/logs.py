# SPDX-License-Identifier: Apache-2.0
"""What a log's record says beside its request and its response."""

import json
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pydantic import TypeAdapter

from vllm_audit.config.routers import upstream_named_in
from vllm_verify.verdicts import BadRequest, CheckFailed
from vllm_verify.wire.fields import FieldScan
from vllm_verify.wire.routes import Route
from vllm_verify.wire.stored import unwrap

_ANSWER_FIELDS = "choices", "output", "content", "delta", "events"
_TIME_FIELDS = "time", "timestamp", "created_at", "created"
# It reads ISO 8601, and Unix time in seconds or milliseconds.
_read_time = TypeAdapter(datetime).validate_python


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
