# SPDX-License-Identifier: Apache-2.0
"""A hosted API in front of a real server, which can be made to go wrong."""

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from tests.support.servers import Server
from tests.support.stand_ins import serving

Json = dict[str, Any]

KEY = "hosted-key"
_FIELDS = {"model", "prompt", "max_tokens", "temperature", "top_p", "echo", "logprobs"}


@dataclass
class Hosted:
    server: Server
    kind: str
    """`whole` passes everything on. The others have only /v1/completions, with `echo`
    and five entries: `ids` takes and gives ids, `mixed` takes ids and gives text, and
    `text` takes one text."""
    before: Callable[[Json], Any] = lambda request: None
    after: Callable[[Json, Json], Any] = lambda request, reply: None
    """They change a request or a reply in place, or return a web.Response to send."""
    delay: float = 0
    requests: list[Json] = field(default_factory=list)
    billed: int = 0
    url: str = ""

    async def relay(self, http: web.Request) -> web.Response:
        if http.headers.get("Authorization") != f"Bearer {KEY}":
            return _error(401, "The key is wrong.")
        if self.kind != "whole" and http.path != "/v1/completions":
            return web.Response(status=404)
        request = await http.json() if http.can_read_body else {}
        self.requests.append(request)
        if self.kind != "whole" and (problem := self._problem_with(request)):
            return _error(400, problem)
        if isinstance(own := self.before(request), web.Response):
            return own
        await asyncio.sleep(self.delay)
        reply = await asyncio.to_thread(
            self.server.send, http.method, http.path, data=json.dumps(request)
        )
        if reply.ok and request.get("stream"):
            return web.Response(body=reply.content, content_type="text/event-stream")
        content = reply.json()
        self.billed += content.get("usage", {}).get("prompt_tokens", 0)
        if reply.ok and isinstance(own := self.after(request, content), web.Response):
            return own
        return web.json_response(content, status=reply.status_code)

    def _problem_with(self, request: Json) -> str | None:
        known = _FIELDS | (
            {"return_tokens_as_token_ids"} if self.kind == "ids" else set()
        )
        if unknown := request.keys() - known:
            return f"Unknown field {min(unknown)}."
        if request.get("logprobs", 0) > 5:
            return "`logprobs` may be at most 5."
        if self.kind == "text" and not isinstance(request["prompt"], str):
            return "`prompt` must be a string."
        return None


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=status)


@contextmanager
def hosting(server: Server, kind: str) -> Iterator[Hosted]:
    hosted = Hosted(server, kind)
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", hosted.relay)
    with serving(app) as url:
        hosted.url = f"{url}/v1"
        yield hosted
