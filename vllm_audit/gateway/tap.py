# SPDX-License-Identifier: Apache-2.0
"""Relays all that a validator sends to its ML node, and copies the replays."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from vllm_audit.gateway.forwarding import TIMEOUT, Downstream, error_reply, passed_on
from vllm_verify.display.text import printable

EXECUTOR_HEADER = "X-Executor"
_LONGEST_NAME = 200


class _Request(msgspec.Struct):
    enforced_tokens: msgspec.Raw = msgspec.Raw(b"null")


@dataclass
class Tap:
    http: aiohttp.ClientSession
    node: str
    keep: Callable[[str | None, bytes], None]
    """Gets a replay's executor and its record, as a line. It must not wait."""

    async def relay(self, request: web.Request) -> web.StreamResponse:
        body, parts = await request.read(), list[bytes]()
        is_replay = _is_replay(request, body)
        try:
            async with self.http.request(
                request.method,
                URL(self.node + request.rel_url.raw_path_qs, encoded=True),
                data=body or None,
                headers=[*passed_on(request.headers), ("Accept-Encoding", "identity")],
                skip_auto_headers=("Accept", "Content-Type", "User-Agent"),
                timeout=TIMEOUT,
                allow_redirects=False,
            ) as reply:
                downstream = Downstream(request, reply, passed_on(reply.headers))
                return await downstream.pass_rest(parts if is_replay else None)
        except (aiohttp.ClientError, TimeoutError) as error:
            return error_reply(502, f"The node failed: {type(error).__name__}.")
        finally:
            if is_replay:  # Also one that broke off, which is then counted.
                name = request.headers.get(EXECUTOR_HEADER, "")[:_LONGEST_NAME]
                asyncio.get_running_loop().call_soon(self._copy, name, body, parts)

    def _copy(self, name: str, request: bytes, parts: list[bytes]) -> None:
        executor = printable(name) or None
        record = {"executor": executor, "request": _as_value(request)}
        record["response"] = _as_value(b"".join(parts))
        self.keep(executor, msgspec.json.encode(record) + b"\n")


def _is_replay(request: web.Request, body: bytes) -> bool:
    if not (request.path.endswith("/chat/completions") and b"enforced_tokens" in body):
        return False
    try:
        enforced = msgspec.json.decode(body, type=_Request).enforced_tokens
    except (ValueError, RecursionError):
        return False
    return bytes(enforced) != b"null"


def _as_value(data: bytes) -> Any:
    """JSON on one line, with every number as it was written, or else a string."""
    text = data.decode(errors="replace")
    try:
        return msgspec.Raw(msgspec.json.format(text, indent=-1).encode())
    except (ValueError, RecursionError):
        return text
