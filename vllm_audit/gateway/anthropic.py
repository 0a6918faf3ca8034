# SPDX-License-Identifier: Apache-2.0
"""What Anthropic's clients do otherwise: where the key goes, and how errors look."""

import json
from typing import Any

from aiohttp import web

KEY_HEADER = "x-api-key"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def is_anthropic(request: web.Request) -> bool:
    route = request.match_info.get("route", "")
    return (
        route.partition("/")[0] == "messages" or "anthropic-version" in request.headers
    )


def key_headers(request: web.Request, authorization: dict[str, str]) -> dict[str, str]:
    """A provider's key in both places: vLLM reads only one, and others the other."""
    key = authorization.get("Authorization", "").partition("Bearer ")[2]
    return authorization | ({KEY_HEADER: key} if key and is_anthropic(request) else {})


@web.middleware
async def errors_in_clients_shape(
    request: web.Request, handler: Any
) -> web.StreamResponse:
    response = await handler(request)
    # A provider's errors are passed on as streams, so this is one of ours.
    is_ours = isinstance(response, web.Response) and response.status >= 400
    if is_ours and "route" in request.match_info and is_anthropic(request):
        usual = "api_error" if response.status >= 500 else "invalid_request_error"
        error = json.loads(response.body)["error"]
        error["type"] = _ERROR_TYPES.get(response.status, usual)
        response.text = json.dumps({"type": "error", "error": error})
    return response
