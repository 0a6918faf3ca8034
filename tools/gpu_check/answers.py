# SPDX-License-Identifier: Apache-2.0
"""Honest answers of every kind, and the verdicts that they must get."""

import random
from collections import Counter
from collections.abc import Sequence

import orjson

from tests.support.servers import CHAT, VALIDATE, Server
from tests.support.traffic import Json, chat_request, stock_requests
from tools.gpu_check.load import post_all
from tools.gpu_check.servers import VALIDATIONS_AT_ONCE

PROCESSED: Json = {
    "logprobs": True,
    "top_logprobs": 5,
    "logprobs_mode": "processed_logprobs",
}


def alike(count: int, length: int, fields: Json) -> list[Json]:
    rng = random.Random(0)
    return [
        chat_request(rng, **fields, max_tokens=length, ignore_eos=True)
        for _ in range(count)
    ]


def varied(count: int, longest: int) -> list[Json]:
    """Each filter and processor, whole and streamed. Of every six, four have an
    `inference_id`, one has only a seed, and one has neither."""
    rng = random.Random(0)
    kinds: list[Json] = [{"inference_id": "gpu-check"}] * 3
    kinds += [{"inference_id": "gpu-check"} | PROCESSED, {}, {"seed": None}]
    # The sampling settings come in order, and a short run should see all sorts.
    requests = rng.sample(stock_requests("gpu-check", max(count, 33), longest), count)
    return [request | kinds[index % 6] for index, request in enumerate(requests)]


def answer(server: Server, requests: Sequence[Json]) -> list[Json]:
    """Bodies for the validate route. The requests run together."""
    replies = post_all(server, CHAT, requests, len(requests)).replies
    return list(map(to_validate, requests, replies))


def to_validate(request: Json, reply: bytes) -> Json:
    response = reply.decode() if request.get("stream") else orjson.Fragment(reply)
    draw = "any" if request["seed"] is None else "vllm"
    draw = "contract" if request.get("inference_id") else draw
    return {"request": request, "response": response, "draw": draw}


def validate(server: Server, bodies: Sequence[Json]) -> list[bytes]:
    return post_all(server, VALIDATE, bodies, VALIDATIONS_AT_ONCE).replies


def not_honest(results: Sequence[bytes], judge: str) -> list[str]:
    """`inconclusive` is a problem too: a validator that has failed says that."""
    others = [r for r in map(orjson.loads, results) if r["verdict"] != "honest"]
    for result in others:
        print(f"    {result['verdict']}: {result['detail']}")
    counts = Counter(f"{r['verdict']} ({r['reason']})" for r in others)
    return [
        f"{judge} calls {count} of {len(results)} honest answers {verdict}"
        for verdict, count in counts.items()
    ]
