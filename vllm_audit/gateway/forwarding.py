# SPDX-License-Identifier: Apache-2.0
"""Plain HTTP between the app and a provider."""

import re
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from urllib.parse import unquote

import aiohttp
from aiohttp import web
from yarl import URL

from vllm_audit.answers.audited import AuditedAnswer, short_name
from vllm_audit.config.settings import Provider
from vllm_audit.gateway.anthropic import KEY_HEADER, key_headers
from vllm_verify.wire.routes import Route

# These describe one connection, or a body that may be rewritten.
_OWN_HEADERS = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"),
    *("host", "expect", "content-length", "content-encoding", "accept-encoding"),
    *("proxy-authorization", "proxy-authenticate", "proxy-connection"),
}
_OF_ONE_REQUEST = re.compile(r"idempotency|request-?id|trace|correlation|digest", re.I)
_MAY_HOLD_A_KEY = re.compile(r"auth|key|token|secret|cookie|password|credential", re.I)
_ANSWERED_BY = "X-Vllm-Audit-Provider"
_DECODED_BY_AIOHTTP = "gzip", "deflate", "br", "zstd"
_COOKIE_SCOPE = re.compile(r";\s*(?:domain|path|secure)\s*(?:=[^;]*)?(?=;|$)", re.I)
# The app decides how long it waits, by leaving.
TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30)


def error_reply(status: int, message: str) -> web.Response:
    """In OpenAI's form, which the app's client shows."""
    error = {
        "message": f"vllm-audit: {message}",
        "type": "gateway_error",
        "code": status,
    }
    return web.json_response({"error": error}, status=status)


def stays_under_base(tail: str) -> bool:
    """A server may decode a path more than once."""
    decoded = unquote(unquote(tail)).replace("\\", "/")
    return not any(part.partition(";")[0] == ".." for part in decoded.split("/"))


def passed_on(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    """RFC 9110 keeps those that `Connection` names to one connection too."""
    pairs = headers.items()
    named = ",".join(value for name, value in pairs if name.lower() == "connection")
    own = _OWN_HEADERS.union(map(str.strip, named.lower().split(",")))
    return [pair for pair in pairs if pair[0].lower() not in own]


def reply_headers(
    request: web.Request, reply: aiohttp.ClientResponse
) -> list[tuple[str, str]]:
    base = request.rel_url.raw_parts[1].replace(";", "%3B")
    # A provider's script would otherwise run as the page's, and could dismiss it.
    headers = [("Content-Security-Policy", "sandbox"), (_ANSWERED_BY, base)]
    for name, value in passed_on(reply.headers):
        if (lowered := name.lower()) == "set-cookie":
            # To the app all providers are one host, and none may get another's cookie.
            value = f"{_COOKIE_SCOPE.sub('', value)}; Path=/{base}/v1"
        # The provider would let any site read what the gateway's key has bought.
        if not lowered.startswith(("access-control-", _ANSWERED_BY.lower())):
            headers.append((name, value))
    encoding = reply.headers.get("Content-Encoding")
    if encoding and encoding.lower() not in _DECODED_BY_AIOHTTP:
        headers.append(("Content-Encoding", encoding))
    return headers


class Upstream:
    """Where one request of the app goes."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        provider: Provider,
        request: web.Request,
        has_key: bool,
    ) -> None:
        """With `has_key`, the app's key is the gateway's, and stays here."""
        self._http, self._method = http, request.method
        self._base, tail = provider.url, request.rel_url.raw_path_qs.split("/", 3)[3]
        self._url = URL(f"{provider.url}/{tail}", encoded=True)
        apps = None if has_key else request.headers.get("Authorization")
        self.authorization = provider.authorization or (
            {"Authorization": apps} if apps else {}
        )
        keys = self.authorization | key_headers(request, provider.authorization)
        passes_key = not (has_key or provider.authorization)
        held = ("authorization",) if passes_key else ("authorization", KEY_HEADER)
        self._headers = [
            p for p in passed_on(request.headers) if p[0].lower() not in held
        ]
        self._headers += [("Accept-Encoding", "identity"), *keys.items()]

    def stamped(
        self, answer: AuditedAnswer, reply: aiohttp.ClientResponse
    ) -> AuditedAnswer:
        """With the provider's id for it, and the keys that were sent beside it."""
        own_id = reply.headers.get("X-Request-Id") or reply.headers.get("Request-Id")
        headers = (v for name, v in self._headers if _MAY_HOLD_A_KEY.search(name))
        keys = *headers, *self._url.query.values()
        return replace(answer, request_id=own_id and own_id[:200], keys=keys)

    def for_another_request(self, route: Route) -> "Upstream":
        """To the same provider with the same key, less what names the app's request."""
        own = copy(self)
        own._headers = [p for p in self._headers if not _OF_ONE_REQUEST.search(p[0])]
        own._url = (URL(self._base) / short_name(route)).with_query(self._url.query)
        return own

    async def send(self, body: bytes) -> aiohttp.ClientResponse:
        return await self._http.request(
            self._method,
            self._url,
            data=body or None,
            headers=self._headers,
            timeout=TIMEOUT,
            allow_redirects=False,
        )


class Downstream:
    """One reply of a provider, on its way to the app. It begins when it must."""

    def __init__(
        self,
        request: web.Request,
        reply: aiohttp.ClientResponse,
        headers: list[tuple[str, str]] | None = None,
    ) -> None:
        self._request, self._reply = request, reply
        self._headers = reply_headers(request, reply) if headers is None else headers
        self._response: web.StreamResponse | None = None

    @property
    def has_begun(self) -> bool:
        return self._response is not None

    async def begin(self) -> web.StreamResponse:
        if self._response is None:
            status = self._reply.status
            self._response = web.StreamResponse(status=status, headers=self._headers)
            await self._response.prepare(self._request)
        return self._response

    async def write(self, data: bytes) -> None:
        if data:
            await (await self.begin()).write(data)

    async def end_with(self, body: bytes) -> web.StreamResponse:
        if self._response is None:
            status = self._reply.status
            return web.Response(status=status, body=body, headers=self._headers)
        await self.write(body)
        return self._response

    async def pass_rest(self, copy: list[bytes] | None = None) -> web.StreamResponse:
        response = await self.begin()
        try:
            async for data in self._reply.content.iter_any():
                if copy is not None:
                    copy.append(data)
                await response.write(data)
        except aiohttp.ClientError:
            return await self.break_off()
        return response

    async def break_off(self) -> web.StreamResponse:
        """A clean end would tell the app that it has the whole answer."""
        response = await self.begin()
        if self._request.transport is not None:
            self._request.transport.close()
        return response
