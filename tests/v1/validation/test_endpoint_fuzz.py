# SPDX-License-Identifier: Apache-2.0
"""No body causes a 500, a hang or a dead engine, and no damage is called honest."""

import copy
import json
import random

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given
from hypothesis import strategies as st

from tests.support.answers import artifact_of, ask, check_honest
from tests.support.auditor import eventually
from tests.support.properties import seeded
from tests.support.servers import VALIDATE

ODD = (
    *(None, True, 0, -1, 2**63, 0.5, 1e308, "", "0", "tail", "-inf", "1e999", "-1e999"),
    *("49152", "4294967296", "\ud800", "<b>", [], {}, [{}], {"tail": "0"}),
)


def paths(node, trail=()):
    if isinstance(node, dict | list):
        for key in list(node if isinstance(node, dict) else range(len(node)))[:40]:
            yield (*trail, key)
            if key != "logprobs" or not node[key]:
                yield from paths(node[key], (*trail, key))
            else:  # Or the entries would outnumber every other field.
                yield (*trail, key, next(iter(node[key])))


def unmerged_stream(server, request):
    """A busy server puts several tokens in a chunk, which would shift every path."""
    chunks = server.chat(request)
    pieces = [c for chunk in chunks for c in chunk["choices"] if "artifact" in c]
    return len(pieces) == request["max_tokens"] and chunks


def honest_bodies(server):
    whole = [
        ask("Hi", max_tokens=3, **fields)
        for fields in ({"top_k": 4}, {"temperature": 2}, {"temperature": 0})
    ]
    streamed = ask("Hi", max_tokens=3, stream=True)
    chunks = eventually(lambda: unmerged_stream(server, streamed))
    batch, responses = [*whole, streamed], [*server.chat_all(whole), chunks]
    check_honest(server, batch, responses)
    return [
        {"request": q, "response": a} for q, a in zip(batch, responses, strict=True)
    ]


def delivered(response):
    """What a user is given and billed for, and the tokens behind it."""
    chunks = response if isinstance(response, list) else [response]
    choices = [choice for chunk in chunks for choice in chunk.get("choices") or ()]
    messages = [c.get("message") or c.get("delta") or {} for c in choices]
    usage = chunks[-1]["usage"]
    return (
        [
            "".join(m.get(part) or "" for m in messages)
            for part in ("content", "reasoning")
        ],
        any(message.get("tool_calls") for message in messages),
        choices[-1]["finish_reason"],
        (usage["prompt_tokens"], usage["completion_tokens"]),
        [position["token"] for position in artifact_of(response)["positions"]],
    )


@pytest.mark.parametrize("count", [200, pytest.param(1500, marks=pytest.mark.slow)])
def test_damaged_bodies(tiny_server, count):
    bodies, rng, verdicts = honest_bodies(tiny_server), random.Random(count), set()
    for _ in range(count):
        original = rng.choice(bodies)
        body = parent = copy.deepcopy(original)
        *trail, key = rng.choice(list(paths(body)))
        for step in trail:
            parent = parent[step]
        if rng.random() < 0.2:
            del parent[key]
        else:
            parent[key] = rng.choice(ODD)
        in_response = bool(trail) and trail[0] == "response"
        if in_response and rng.random() < 0.3:
            body["stages"] = ["distance"]

        reply = tiny_server.post(VALIDATE, body, timeout=120)
        assert reply.status_code in ((200,) if in_response else (200, 400, 404))
        result = reply.json()
        assert result.get("reason") != "validator_error", json.dumps(body)
        if result.get("verdict") == "honest":
            assert delivered(body["response"]) == delivered(original["response"])
        verdicts.add(result.get("verdict"))

    assert verdicts == {"honest", "fraud", "inconclusive", None}
    assert tiny_server.send("GET", "/health").ok


@pytest.mark.parametrize("examples", [30, pytest.param(200, marks=pytest.mark.slow)])
def test_bodies_from_the_schema(server, examples):
    spec = server.send("GET", "/openapi.json").json()
    schemas = spec["components"]["schemas"]
    # Plain messages: others could name a URL for the server to fetch.
    fields = schemas["ChatCompletionRequest"]["properties"]
    fields["messages"] = {"const": [{"role": "user", "content": "Hi"}]}
    operation = schemathesis.openapi.from_dict(spec)[VALIDATE]["POST"]
    statuses = set()

    @seeded(examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(operation.as_strategy(), st.sampled_from(honest_bodies(server)))
    def check(case, real):
        request = {**case.body["request"], "inference_id": "test-1", "model": None}
        for body in (
            case.body,
            {**real, "response": case.body["response"]},
            {**real, "request": {**request, **real["request"]}},
        ):
            reply = server.post(VALIDATE, body, timeout=120)
            assert reply.status_code in (200, 400, 404), reply.text
            if body["response"] is not real["response"]:
                assert reply.json().get("verdict") != "honest"
            statuses.add(reply.status_code)

    check()
    assert {200, 400} <= statuses
    assert server.send("GET", "/health").ok
