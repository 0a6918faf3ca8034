# SPDX-License-Identifier: Apache-2.0
"""Who may use the gateway and read its page."""

import base64
import hmac
import ipaddress
from typing import Any

from aiohttp import web

from vllm_audit.gateway.anthropic import KEY_HEADER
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
        reads_page = request.method == "GET" and "route" not in request.match_info
        if not reads_page and _is_from_another_site(request):
            return error_reply(403, "Requests from other sites are refused.")
        if key is None and not is_loopback(request.url.host):
            return error_reply(403, "Without a key, only a loopback address is served.")
        if key is not None and not _has_key(request, key):
            reply = error_reply(401, "The key is missing or wrong.")
            reply.headers["WWW-Authenticate"] = 'Basic realm="vllm-audit"'
            return reply
        return await handler(request)

    return check


def _is_from_another_site(request: web.Request) -> bool:
    if site := request.headers.get("Sec-Fetch-Site"):
        return site not in ("none", "same-origin")
    # Over plain HTTP off loopback, a browser sends only this.
    origin = request.headers.get("Origin")
    return origin is not None and origin.partition("://")[2] != request.host


def _has_key(request: web.Request, key: str) -> bool:
    """A client sends a bearer token or Anthropic's header, and a browser a password."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    try:
        if scheme.lower() == "basic":
            token = base64.b64decode(token).decode().partition(":")[2]
    except ValueError:
        token = ""
    offers = filter(None, (token, request.headers.get(KEY_HEADER)))
    own = key.encode()
    return any(hmac.compare_digest(o.encode(errors="replace"), own) for o in offers)
