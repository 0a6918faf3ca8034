# SPDX-License-Identifier: Apache-2.0
"""Plain HTTP between the app and a provider."""

from collections.abc import Mapping
from urllib.parse import unquote

import aiohttp
from aiohttp import web
from yarl import URL

from vllm_audit.config import Provider

# These describe one connection, or a body that may be rewritten.
_OWN_HEADERS = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"),
    *("host", "expect", "content-length", "content-encoding", "accept-encoding"),
    *("proxy-authorization", "proxy-authenticate", "cookie", "set-cookie"),
}
# The app decides how long it waits, by leaving.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30)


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
    return [pair for pair in headers.items() if pair[0].lower() not in _OWN_HEADERS]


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
        tail = request.rel_url.raw_path_qs.split("/", 3)[3]
        self._url = URL(f"{provider.url}/{tail}", encoded=True)
        apps = None if has_key else request.headers.get("Authorization")
        self.authorization = provider.authorization or (
            {"Authorization": apps} if apps else {}
        )
        self._headers = [
            p for p in passed_on(request.headers) if p[0].lower() != "authorization"
        ]
        self._headers += [("Accept-Encoding", "identity"), *self.authorization.items()]

    async def send(self, body: bytes) -> aiohttp.ClientResponse:
        return await self._http.request(
            self._method,
            self._url,
            data=body or None,
            headers=self._headers,
            timeout=_TIMEOUT,
            allow_redirects=False,
        )


async def begin_reply(
    request: web.Request, reply: aiohttp.ClientResponse
) -> web.StreamResponse:
    response = web.StreamResponse(status=reply.status, headers=passed_on(reply.headers))
    await response.prepare(request)
    return response


async def pass_rest(
    request: web.Request, reply: aiohttp.ClientResponse, response: web.StreamResponse
) -> web.StreamResponse:
    try:
        async for data in reply.content.iter_any():
            await response.write(data)
    except aiohttp.ClientError:
        break_off(request)
    return response


def break_off(request: web.Request) -> None:
    """A clean end would tell the app that it has the whole answer."""
    if request.transport is not None:
        request.transport.close()
