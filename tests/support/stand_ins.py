# SPDX-License-Identifier: Apache-2.0
"""A provider and a validator with no model, for the auditor's tests and benchmark.

python -m tests.support.stand_ins --host 127.0.0.1 --port 8000
"""

import argparse
import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from aiohttp import web
from anyio.from_thread import start_blocking_portal

from vllm_verify.evidence.error_sizes import SIZES

Json = dict[str, Any]

PROFILE = "ab" * 32
WORDS = "One", " two", " three"
# No fewer answers earn `ok`, however long they are.
ENOUGH = 4
_LOGPROBS = "logprobs", "top_logprobs"
# What each kind of provider knows. A strict one refuses the rest.
KNOWN = {
    "fork": {"inference_id", "profile", "return_token_ids", "seed", *_LOGPROBS},
    "stock": {"return_token_ids", "seed", *_LOGPROBS},
    "strict": {"seed"},
    "strictest": set(),
}


@dataclass
class StandIn:
    kind: str = "fork"
    keeps_requests: bool = True
    requests: list[Json] = field(default_factory=list)
    keys: list[str | None] = field(default_factory=list)
    validated: list[Json] = field(default_factory=list)
    notices: list[Json] = field(default_factory=list)
    misbehaviour: Callable[[web.Request], Awaitable[web.StreamResponse]] | None = None
    verdict: Json = field(default_factory=dict)
    """Fields that replace those of an honest result."""
    validator_is_up: bool = True
    url: str = ""
    profile: str = PROFILE
    """A fork refuses a pin of any other."""

    def app(self) -> web.Application:
        app = web.Application(client_max_size=2**28)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/chat/completions/validate", self._validate)
        app.router.add_get("/v1/validation/profile", self._profile)
        app.router.add_post("/hook", self._hook)
        return app

    async def _profile(self, _: web.Request) -> web.Response:
        return web.json_response({"sha256": self.profile})

    async def _hook(self, request: web.Request) -> web.Response:
        self.notices.append(await request.json())
        return web.Response()

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        return await (self.misbehaviour or self.answer)(http)

    async def answer(self, http: web.Request) -> web.StreamResponse:
        request = await http.json()
        if self.keeps_requests:
            self.requests.append(request)
            self.keys.append(http.headers.get("Authorization"))
        unknown = request.keys() & KNOWN["fork"] - KNOWN[self.kind]
        if unknown and self.kind.startswith("strict"):
            return web.json_response(
                {"error": {"message": "Unknown field"}}, status=400
            )
        known = {name: value for name, value in request.items() if name not in unknown}
        if known.get("profile") not in (None, self.profile):
            return web.json_response({"error": {"param": "profile"}}, status=409)
        usage = {"prompt_tokens": 5, "completion_tokens": len(WORDS)}
        if not request.get("stream"):
            choice = _choice(known, "stop", message={"content": "".join(WORDS)})
            return web.json_response({"choices": [choice], "usage": usage})

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(http)
        for word in WORDS:
            ending = "stop" if word == WORDS[-1] else None
            choice = _choice(known, ending, delta={"content": word})
            await response.write(_event({"choices": [choice]}))
            await asyncio.sleep(request.get("pause", 0))
        if request.get("stream_options"):
            await response.write(_event({"choices": [], "usage": usage}))
        await response.write(b"data: [DONE]\n\n")
        return response

    async def _validate(self, http: web.Request) -> web.Response:
        if not self.validator_is_up:
            return web.Response(status=503)
        body = await http.json()
        if self.keeps_requests:
            self.validated.append(body)
        evidence = self.verdict.get("evidence", -2.0)
        prompt = str(body["request"]["messages"][-1]["content"])
        texts = [*WORDS, prompt[:200].encode(errors="replace").decode()]
        scores = [0, 0.02, max(evidence, 0), 0]
        shaded = ("draw_gap", "total_variation", "support_error")
        distance = {
            "log10_evidence": evidence,
            "log10_evidence_as_asked": evidence,
            "counts": True,
            "fit": fit_of(evidence, len(texts)),
            "positions": {"text": texts} | dict.fromkeys(shaded, scores),
        }
        return web.json_response(
            {"verdict": "honest", "distance": distance} | self.verdict
        )


def fit_of(log10_evidence: float, tokens: int) -> Json:
    """Evidence for an executor comes with an error that is far below the line."""
    curve = min(log10_evidence, 0) * 10 * np.log(SIZES / 0.05).clip(min=0)
    return {"tokens": tokens, "errors": {"promised": {"of_sizes": curve.tolist()}}}


def _choice(request: Json, finish_reason: str | None, **text: Json) -> Json:
    choice: Json = {"index": 0, **text, "finish_reason": finish_reason}
    listed = {"content": [{"token": "One", "logprob": -0.5, "top_logprobs": []}]}
    choice["logprobs"] = listed if request.get("logprobs") else None
    if request.get("inference_id"):
        choice["artifact"] = {"positions": [{"token": "1", "logprobs": {"1": "0.0"}}]}
    if request.get("return_token_ids"):
        choice["token_ids"] = [1]
    return choice


def _event(chunk: Json) -> bytes:
    return f"data: {json.dumps(chunk)}\n\n".encode()


@contextmanager
def standing_in() -> Iterator[StandIn]:
    stand_in = StandIn()
    with serving(stand_in.app()) as stand_in.url:
        yield stand_in


@contextmanager
def serving(app: web.Application) -> Iterator[str]:
    async def start() -> web.AppRunner:
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    with start_blocking_portal() as portal:
        runner = portal.call(start)
        try:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            portal.call(runner.cleanup)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    app = StandIn(keeps_requests=False).app()
    web.run_app(app, **vars(parser.parse_args()), backlog=2048, access_log=None)
