# SPDX-License-Identifier: Apache-2.0
"""Records that pass Stage 1 at any length, and a stand-in for a validating server.

Neither needs a model, so they measure and test the command line alone.
"""

import json
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from tests.support.documents import Json, build_response, draw_positions


def made_up_record(inference_id: str, length: int = 8, listed: int = 5) -> Json:
    request = {
        "messages": [{"role": "user", "content": "Say something."}],
        "inference_id": inference_id,
        "seed": 7,
        "temperature": 0.7,
        "top_k": listed,
        "max_tokens": length,
    }
    rng = random.Random(inference_id)
    lists = (
        {str(t): f"{-rng.uniform(1, 5):.6f}" for t in rng.sample(range(40_000), listed)}
        for _ in range(length)
    )
    positions = draw_positions(request, lists)
    response = build_response(request, positions, "word " * length, "length", range(3))
    return {"request": request, "response": response}


def made_up_result(body: Json, log10_evidence: float = -0.5, score: float = 0) -> Json:
    """An honest verdict in the endpoint's shape, with one score at every position."""
    length = body["request"]["max_tokens"]
    scores = dict.fromkeys(
        ("mae", "total_variation", "draw_gap", "support_error"), score
    )
    distance: Json = {
        "verdict": "honest",
        "log10_evidence": log10_evidence,
        "policy": "default",
        "counts": True,
        **scores,
    }
    if body.get("per_position"):
        columns = {
            **scores,
            "text": "word ",
            "tail_gap": None,
            "overclaim": 0,
            "uncertainty": 0.5,
            **{"least_error": -1, "most_error": 1, "centring_error": 0},
            **{"least_tail_error": None, "most_tail_error": None},
            "logprob_error": score,
        }
        distance["positions"] = {name: [x] * length for name, x in columns.items()}
    return {
        "object": "validation",
        "verdict": "honest",
        "text_checked": True,
        "distance": distance,
    }


class Reply(NamedTuple):
    content: Any
    status: int | None = 200
    """None drops the connection."""
    headers: Mapping[str, str] = {}


@contextmanager
def stand_in_server(answer: Callable[[Json, Any], Reply]) -> Iterator[str]:
    """Yield a loopback URL. `answer` gets each decoded body and its HTTP request."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            data = self.rfile.read(int(self.headers["Content-Length"]))
            reply = answer(json.loads(data), self)
            if reply.status is None:
                return
            self.send_response(reply.status)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            with suppress(ConnectionError):  # A run that stops leaves its requests.
                self.end_headers()
                self.wfile.write(json.dumps(reply.content).encode())

        def log_message(self, *args: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
