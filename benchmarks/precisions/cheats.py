# SPDX-License-Identifier: Apache-2.0
"""Providers that hide a 4-bit copy, as proxies before real llama.cpp servers."""

import json
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import requests

from benchmarks.precisions.true_error import prefill
from tests.support.cheats.models import tokenizer
from tests.support.servers import CHAT, Json, Server

_COLD = 0.2
_SWAPPED_SHARE = 0.25


@dataclass
class Cheat:
    copy: Server
    real: Server
    scorer: Server
    """The real model on vLLM, since llama.cpp gives no logprobs of a prompt."""
    rng: random.Random = field(default_factory=random.Random)

    def forged(self, request: Json) -> Json:
        """The copy's tokens, with the logprobs that the real model gives them."""
        answer = self.copy.chat(request)
        if logprobs := answer["choices"][0].get("logprobs"):
            positions, count = logprobs["content"], request.get("top_logprobs") or 0
            tokens = [position["id"] for position in positions]
            rows = prefill(self.scorer, request["messages"], tokens, count)
            for position, row in zip(positions, rows, strict=True):
                likeliest = sorted(row, key=row.__getitem__, reverse=True)[:count]
                position["logprob"] = row[position["id"]]
                position["top_logprobs"] = [_entry(t, row[t]) for t in likeliest]
        return answer

    def cold(self, request: Json) -> Json:
        greedy = request.get("temperature") == 0
        return self.copy.chat(request | {"temperature": 0 if greedy else _COLD})

    def quarter(self, request: Json) -> Json:
        swapped = self.rng.random() < _SWAPPED_SHARE
        return (self.copy if swapped else self.real).chat(request)


CHEATS = {"forged": Cheat.forged, "cold": Cheat.cold, "quarter": Cheat.quarter}


def _entry(token: int, logprob: float) -> Json:
    # As llama.cpp writes it: the end of an answer has no text.
    text = tokenizer().decode([token], skip_special_tokens=True)
    return {"id": token, "token": text, "bytes": [*text.encode()], "logprob": logprob}


@contextmanager
def proxy(answer: Callable[[Json], Json], behind: Server) -> Iterator[Server]:
    """Chats, which must not be streams, go to `answer`, and all else to `behind`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.path != CHAT:
                return self._relay(behind.send(self.command, self.path, data=body))
            try:
                self._reply(200, json.dumps(answer(json.loads(body))).encode())
            except requests.HTTPError as error:
                assert error.response is not None
                self._relay(error.response)

        do_GET = do_POST

        def _relay(self, reply: requests.Response) -> None:
            self._reply(reply.status_code, reply.content)

        def _reply(self, status: int, body: bytes) -> None:
            self.send_response_only(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield Server(f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()
