# SPDX-License-Identifier: Apache-2.0
"""Who may use the gateway and read its page."""

import base64
import hmac
import ipaddress
from typing import Any

from aiohttp import web

from vllm_audit.gateway.forwarding import error_reply


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def guard(key: str | None) -> Any:
    @web.middleware
    async def check(request: web.Request, handler: Any) -> web.StreamResponse:
        # A site open in a browser here could otherwise spend the providers' keys.
        if request.method != "GET" and request.headers.get(
            "Sec-Fetch-Site", "none"
        ) not in ("none", "same-origin"):
            return error_reply(403, "Requests from other sites are refused.")
        if key is None and not is_loopback(request.url.host):
            return error_reply(403, "Without a key, only a loopback address is served.")
        if key is not None and not hmac.compare_digest(_offered(request), key.encode()):
            reply = error_reply(401, "The key is missing or wrong.")
            reply.headers["WWW-Authenticate"] = 'Basic realm="vllm-audit"'
            return reply
        return await handler(request)

    return check


def _offered(request: web.Request) -> bytes:
    """A client sends a bearer token, and a browser a password."""
    header = request.headers.get("Authorization", "")
    scheme, _, token = header.partition(" ")
    try:
        if scheme.lower() == "basic":
            token = base64.b64decode(token).decode().partition(":")[2]
    except ValueError:
        token = ""
    return token.encode(errors="replace")
