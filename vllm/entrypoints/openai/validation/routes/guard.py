# SPDX-License-Identifier: Apache-2.0
"""Refuses our request fields on routes that would silently ignore them."""

from fastapi import Depends, FastAPI
from fastapi.requests import HTTPConnection, Request

from vllm.exceptions import VLLMValidationError

CHAT_ROUTE = "/v1/chat/completions"
_FIELDS = ("inference_id", "enforced_tokens", "profile")
_EXEMPT = (CHAT_ROUTE, f"{CHAT_ROUTE}/validate")


async def _refuse_ignored_fields(connection: HTTPConnection) -> None:
    if (
        not isinstance(connection, Request)
        or "json" not in connection.headers.get("content-type", "").lower()
        or connection.scope["route"].path in _EXEMPT
    ):
        return
    try:
        body = await connection.json()  # Cached, so it is parsed only once.
    except (ValueError, RecursionError):
        return  # The route reports this in its own way.
    if not isinstance(body, dict):
        return
    for fields in body, body.get("sampling_params"):
        for name in _FIELDS:
            if isinstance(fields, dict) and fields.get(name) is not None:
                raise VLLMValidationError(
                    f"`{name}` is supported only on {CHAT_ROUTE}.", parameter=name
                )


def guard_routes(app: FastAPI) -> None:
    """Call before any route is added."""
    app.router.dependencies.append(Depends(_refuse_ignored_fields))
