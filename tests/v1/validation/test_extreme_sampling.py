# SPDX-License-Identifier: Apache-2.0
"""No sampling value, under any draw, harms the engine or accuses an honest answer."""

import random

import pytest

from tests.support.answers import ask, profile_of
from tests.support.servers import CHAT, VALIDATE

EXTREMES = {
    "temperature": (0, 5e-324, 1e-17, 0.01, 1, 2),
    "top_p": (5e-324, 1e-17, 1e-7, 1 - 1e-16, 1),
    "top_k": (-1, 1, 2, 64, 49152, 2**31 - 1),
    "min_p": (0, 5e-324, 1e-17, 1 - 1e-16, 1),
    "repetition_penalty": (1e-3, 1, 1e3),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "seed": (-(2**63), 0, 2**53 + 1, 2**63 - 2),
}


def verdict_of(server, request, response, **options):
    reply = server.post(
        VALIDATE,
        {"request": request, "response": response, "per_position": True, **options},
    )
    assert reply.ok, (request, reply.text)
    assert reply.json()["fault"] != "validator", (
        request,
        options,
        reply.json()["detail"],
    )
    return reply.json()["verdict"]


@pytest.mark.parametrize("draw", ["contract", "vllm", "any"])
def test_extreme_values_through_every_draw(tiny_server, draw):
    rng, judged = random.Random(draw), 0
    plain = ask(max_tokens=4, return_token_ids=True)
    plain["inference_id"] = plain["inference_id"] if draw == "contract" else None
    other = tiny_server.chat(plain)
    for _ in range(40):
        names = rng.sample(sorted(EXTREMES), rng.randint(1, 4))
        request = (
            plain | {"temperature": 1} | {n: rng.choice(EXTREMES[n]) for n in names}
        )
        if (reply := tiny_server.post(CHAT, request)).status_code == 400:
            continue
        verdict_of(tiny_server, request, other, draw=draw)
        for pin in {}, {"profile": profile_of(tiny_server)}:
            assert (
                verdict_of(tiny_server, request, reply.json(), draw=draw, **pin)
                != "fraud"
            ), request
        judged += 1
    assert judged > 25 and tiny_server.send("GET", "/health").ok


@pytest.mark.parametrize("fields", [{"top_p": 1e-17}, {"n": 2, "seed": 2**63 - 1}])
def test_a_value_at_its_limit_gets_a_verdict(tiny_server, fields):
    plain = ask(inference_id=None, temperature=1, max_tokens=4, return_token_ids=True)
    response = tiny_server.chat(plain | fields | {"seed": 1})
    assert verdict_of(tiny_server, plain | fields, response, draw="vllm") != "fraud"
