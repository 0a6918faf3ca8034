# SPDX-License-Identifier: Apache-2.0
"""What a Gonka node does with its engine, written from its public source."""

import json
from statistics import fmean

from tests.support.servers import CHAT


def as_sent(request, mode):
    """The node's own fields, and a trip through Go's maps."""
    limit = request["max_tokens"]
    request = request | {
        "logprobs": True,
        "top_logprobs": 5,
        "skip_special_tokens": False,
        "return_token_ids": True,
        "max_completion_tokens": limit,
        "logprobs_mode": mode,
        **(
            {"stream_options": {"include_usage": True}} if request.get("stream") else {}
        ),
    }
    return json.loads(json.dumps(request, sort_keys=True))


def _stripped(response):
    response = response | {"id": "devshard-7-100"}
    response.pop("prompt_token_ids", None)
    for choice in response["choices"]:
        choice.pop("token_ids", None)
        for position in (choice.get("logprobs") or {}).get("content", ()):
            for entry in position, *position["top_logprobs"]:
                del entry["bytes"]
            del position["logprob"]
    return response


def execute(server, request):
    """The answer as the node stores it."""
    reply = server.post(CHAT, request)
    assert reply.ok, reply.text
    if not request.get("stream"):
        return _stripped(reply.json())
    *lines, done = filter(None, reply.text.split("\n"))
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert done == "data: [DONE]" and chunks[-1]["usage"]
    return {"events": [*(f"data: {json.dumps(_stripped(c))}" for c in chunks), done]}


def positions_of(stored):
    events = stored.get("events")
    chunks = [json.loads(line[6:]) for line in events[:-1]] if events else [stored]
    choices = (choice for chunk in chunks for choice in chunk["choices"])
    return [p for c in choices for p in (c.get("logprobs") or {}).get("content", ())]


def enforcing(request, positions):
    tokens = [
        {"token": p["token"], "top_tokens": [t["token"] for t in p["top_logprobs"]]}
        for p in positions
    ]
    return request | {"enforced_tokens": {"tokens": tokens}}


def similarity(validator, request, positions):
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    replayed = positions_of(
        execute(validator, enforcing(request, positions) | streamed)
    )
    distances = []
    for theirs, ours in zip(positions, replayed, strict=True):
        assert ours["token"] == theirs["token"] == ours["top_logprobs"][0]["token"]
        assert len(ours["top_logprobs"]) == 5
        assert all(entry["token"].isdigit() for entry in ours["top_logprobs"])
        listed = {entry["token"]: entry["logprob"] for entry in theirs["top_logprobs"]}
        ranked = sorted(listed.values())
        absent = 2 * ranked[0] - (ranked[1] if len(ranked) > 1 else ranked[0] - 100)
        pairs = [
            (t["logprob"], listed.get(t["token"], absent)) for t in ours["top_logprobs"]
        ]
        distances.append(
            fmean(abs(v - e) / (1e-6 + abs(v) + abs(e)) / 2 for v, e in pairs)
        )
    return 1 - fmean(distances)
