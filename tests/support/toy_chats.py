# SPDX-License-Identifier: Apache-2.0
"""The toy model behind a server that only chats. Its tokens are words like ` w12`."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from aiohttp import web

from tests.support.toy_models import Json, logprobs_of, top_of
from vllm_verify.references.chat.live import ChatReference
from vllm_verify.references.served.connection import Connection
from vllm_verify.references.served.listing import ModelNames

MODEL = "toy"


@dataclass
class ToyChat:
    error: float = 0.0
    """In the gap between two logits. It is the same at each request."""
    noise: float = 0.0
    """The same, but new at each request."""
    seed: int = 0
    has_logprobs: bool = True
    edit: Callable[[Json, Json], Any] = lambda request, choice: None
    requests: list[Json] = field(default_factory=list)
    keys: set[str | None] = field(default_factory=set)
    address = url = "toy"

    def answer(self, request: Json) -> Json:
        self.requests.append(request)
        count, noise = (
            request["max_tokens"],
            (self.noise / 2**0.5, 10**6 * self.seed + len(self.requests)),
        )
        # A position's logits must not depend on how many are asked for.
        own = logprobs_of(request, max(count, 48), self.error / 2**0.5, noise)[:count]
        rows = [
            [{"token": f" w{i}", "logprob": v} for i, v in zip(*row, strict=True)]
            for row in zip(*(each.tolist() for each in top_of(own, 5)), strict=True)
        ]
        picks = np.random.default_rng(request.get("seed", 0)).integers(2, size=count)
        picks *= request.get("temperature", 1) > 0
        content = [r[n] | {"top_logprobs": r} for r, n in zip(rows, picks, strict=True)]
        text = "".join(position["token"] for position in content)
        choice: Json = {"message": {"content": text}, "finish_reason": "length"}
        if self.has_logprobs and request.get("logprobs"):
            choice["logprobs"] = {"content": content}
        self.edit(request, choice)
        usage = {"prompt_tokens": len(str(request["messages"])) // 4}
        return {"choices": [choice], "usage": usage | {"completion_tokens": count}}

    async def send(self, path: str, data: bytes | None, *_: Any, **__: Any) -> bytes:
        """In place of a Client."""
        reply = self.answer(json.loads(data)) if data else {"data": [{"id": MODEL}]}
        return json.dumps(reply).encode()

    def as_reference(self) -> ChatReference:
        client: Any = self
        return ChatReference(Connection(client), ModelNames())


def chat_app(chats: dict[str, ToyChat]) -> web.Application:
    """Each is at /NAME/v1. Any other name fails."""

    async def models(http: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": MODEL}]})

    async def chat(http: web.Request) -> web.StreamResponse:
        if (own := chats.get(http.match_info["name"])) is None:
            return web.json_response({"error": {"message": "No power."}}, status=500)
        own.keys.add(http.headers.get("Authorization"))
        reply = own.answer(request := await http.json())
        if not request.get("stream"):
            return web.json_response(reply)
        (choice,) = reply["choices"]
        choice["delta"] = choice.pop("message")
        text = f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n"
        return web.Response(text=text, content_type="text/event-stream")

    app = web.Application()
    app.router.add_get("/{name}/v1/models", models)
    app.router.add_post("/{name}/v1/chat/completions", chat)
    return app
