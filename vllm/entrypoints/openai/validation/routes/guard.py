# SPDX-License-Identifier: Apache-2.0
"""Refuses our request fields on routes that would silently ignore them."""

from fastapi import Depends, FastAPI
from fastapi.requests import HTTPConnection, Request

from vllm.exceptions import VLLMValidationError
from vllm.v1.deterministic.executing.admission import named_in_errors
from vllm_verify.wire.routes import Route

_WITH_ARTIFACTS = [Route.CHAT, Route.COMPLETIONS, Route.RESPONSES]
_ROUTES_OF = {
    "inference_id": _WITH_ARTIFACTS,
    "profile": _WITH_ARTIFACTS,
    "enforced_tokens": [Route.CHAT],
}
_EXEMPT = Route.CHAT, *(f"{route}/validate" for route in Route)


def refuse_fields(fields: object, path: str) -> None:
    for name, routes in _ROUTES_OF.items():
        if (
            isinstance(fields, dict)
            and fields.get(name) is not None
            and path not in routes
        ):
            raise VLLMValidationError(
                f"`{name}` is supported only on {', '.join(routes)}.",
                parameter=named_in_errors(name),
            )


async def _refuse_ignored_fields(connection: HTTPConnection) -> None:
    if (
        not isinstance(connection, Request)
        or "json" not in connection.headers.get("content-type", "").lower()
        or (path := connection.scope["route"].path) in _EXEMPT
    ):
        return
    try:
        body = await connection.json()  # Cached, so it is parsed only once.
    except (ValueError, RecursionError):
        return  # The route reports this in its own way.
    if isinstance(body, dict):
        refuse_fields(body, path)
        refuse_fields(body.get("sampling_params"), path)


def guard_routes(app: FastAPI) -> None:
    """Call before any route is added."""
    app.router.dependencies.append(Depends(_refuse_ignored_fields))
