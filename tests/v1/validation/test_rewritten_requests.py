# SPDX-License-Identifier: Apache-2.0
"""A request that changes on its way, or in a store, gets no honest executor blamed."""

import base64
import io
import json
import random
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from tests.support.answers import (
    HONEST,
    SCHEMA,
    WEATHER,
    ask,
    check_honest,
    inconclusive,
    outcome,
)
from tests.support.front_ends import MODEL_NAME
from tests.support.servers import CHAT
from tests.support.traffic import chat_request, random_sampling

REQUEST_DIFFERS = inconclusive("request_differs", "unknown")
ROWS = {
    "type": "array",
    "minItems": 2,
    "items": {
        "type": "object",
        "properties": {"zone": {"enum": ["a", "b"]}, "age": {"type": "boolean"}},
        "required": ["zone", "age"],
        "additionalProperties": False,
    },
}


def tools(**function):
    return [{"type": "function", "function": {**WEATHER, **function}}]


def as_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


def with_sorted_keys(request):
    return json.loads(json.dumps(request, sort_keys=True))


def narrowed(request):
    return json.loads(json.dumps(request), parse_float=lambda x: float(np.float32(x)))


@pytest.mark.parametrize("name", ["temperature", "top_p", "frequency_penalty"])
def test_a_relay_narrows_a_number(front_ends, name):
    server, request = front_ends(), ask(**{name: 0.7})
    result = server.validate(request, server.chat(narrowed(request)))
    assert outcome(result) == REQUEST_DIFFERS
    assert f"`{name}`" in result["detail"]
    assert result["distance"]["counts"]
    assert result["distance"]["verdict"] == "honest"


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": as_schema(ROWS)},
        {"structured_outputs": {"json": ROWS}},
        {
            "tools": tools(parameters=ROWS["items"], strict=True),
            "tool_choice": "required",
        },
    ],
    ids=["response_format", "structured_outputs", "tools"],
)
def test_a_store_sorts_a_schemas_keys(front_ends, fields):
    server = front_ends.parsing("hermes")
    requests = [ask(**fields, seed=seed, max_tokens=48) for seed in range(4)]
    stored = list(map(with_sorted_keys, requests))
    for result in server.validate_all(stored, check_honest(server, requests)):
        assert outcome(result) == REQUEST_DIFFERS
        assert "`grammar`" in result["detail"]
        assert not result["distance"]["counts"]


def test_the_order_of_other_keys_does_not_matter(front_ends):
    server = front_ends()
    request = ask(logit_bias={"300": 2.0, "260": 1}, stop="zz", tools=[])
    stored = with_sorted_keys(request | {"stop": ["zz"], "tools": None})
    check_honest(server, [stored], [server.chat(request)])


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_gateway_strips_strict(front_ends, tool_choice):
    server = front_ends.parsing("hermes")
    sent = ask(tools=tools(strict=True), tool_choice=tool_choice, max_tokens=32)
    result = server.validate(sent, server.chat(sent | {"tools": tools()}))
    assert outcome(result) == REQUEST_DIFFERS
    assert "`tools`" in result["detail"]


@pytest.mark.parametrize(
    "fields",
    [{"temperature": ".7"}, {"seed": "007"}, {"top_k": "+5"}, {"max_tokens": "4.0"}],
    ids=str,
)
def test_what_chat_takes_gets_a_verdict(front_ends, fields):
    check_honest(front_ends(), [ask(**fields)])


def about_a_picture(colour):
    data = io.BytesIO()
    Image.new("RGB", (28, 28), colour).save(data, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
    image = {"type": "image_url", "image_url": {"url": url}}
    return ask([image, {"type": "text", "text": "What is it?"}], max_tokens=48)


def test_another_image_under_the_same_placeholders(front_ends):
    server, red, blue = front_ends(), about_a_picture("red"), about_a_picture("blue")
    (response,) = check_honest(server, [red])
    result = server.validate(blue, response)
    assert outcome(result) == inconclusive("prompt_differs", "unknown")
    assert "media" in result["detail"]
    assert (result["distance"]["verdict"], result["distance"]["counts"]) == (
        "fraud",
        False,
    )


# A rewrite gives a field one of these values, or drops it. The id is left alone,
# because an answer under another id is another answer.
VALUES = {
    "temperature": (0, 0.3, 1, 1.7),
    "top_k": (-1, 3, 100),
    "top_p": (0.5, 1),
    "min_p": (0, 0.2),
    "repetition_penalty": (1, 1.8),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (0, 2),
    "seed": (0, -1, 2**53 + 1, 2**53),
    "max_tokens": (1, 9, 40),
    "max_completion_tokens": (5, 30),
    "min_tokens": (0, 1),
    "stop": ("e", ["a", "t"], []),
    "stop_token_ids": ([260], list(range(100, 9000))),
    "include_stop_str_in_output": (True, False),
    "ignore_eos": (True, False),
    "skip_special_tokens": (True, False),
    "spaces_between_special_tokens": (False,),
    "logit_bias": ({"260": 100}, {"2": 100}, {"1": 100}, {"5": 100}),
    "allowed_token_ids": ([2, 260, 335], list(range(200, 300))),
    "bad_words": (["the"],),
    "repetition_detection": ({"max_pattern_size": 1, "min_count": 2},),
    "response_format": ({"type": "text"}, {"type": "json_object"}, as_schema(ROWS)),
    "structured_outputs": ({"regex": "[a-z ]+"}, {"choice": ["yes"]}, {"json": SCHEMA}),
    "tools": (tools(), tools(strict=True), tools(name="other")),
    "tool_choice": ("none", "auto", "required"),
    "parallel_tool_calls": (True, False),
    "stream": (True, False),
    "stream_options": ({"include_usage": True},),
    "echo": (True,),
    "add_generation_prompt": (False,),
    "add_special_tokens": (True,),
    "truncate_prompt_tokens": (4, 400),
    "chat_template_kwargs": ({"think": True},),
    "include_reasoning": (False,),
    "model": (MODEL_NAME,),
    "logprobs": (True,),
    "return_token_ids": (True,),
    "user": ("someone",),
    "cache_salt": ("salt",),
    "messages": (
        [{"role": "user", "content": "Hi"}],
        [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Oh"}],
    ),
}


def rewritten(rng, request):
    request = dict(request)
    for _ in range(rng.choice([1, 1, 2, 4])):
        present = sorted(request.keys() & VALUES.keys())
        name = rng.choice(rng.choice([present, sorted(VALUES)]))
        request[name] = rng.choice(VALUES[name])
        if name not in ("messages", "max_tokens") and rng.random() < 0.25:
            del request[name]
    return rng.choice([dict, dict, narrowed, with_sorted_keys])(request)


@pytest.mark.parametrize("count", [50, pytest.param(800, marks=pytest.mark.slow)])
def test_no_rewrite_gets_an_honest_executor_blamed(front_ends, count):
    server, rng, seen = front_ends.parsing("hermes"), random.Random(count), Counter()
    for _ in range(count):
        sent = rewritten(rng, chat_request(rng, **random_sampling(rng), max_tokens=24))
        received = rewritten(rng, sent)
        reply = server.post(CHAT, received)
        if not reply.ok or not server.post(CHAT, sent | {"max_tokens": 1}).ok:
            continue  # Fields that do not go together.
        response = reply.text if received.get("stream") else reply.json()
        result = server.validate(sent, response)
        assert result["fault"] in (None, "unknown"), (sent, received, result["detail"])
        seen[outcome(result)] += 1
    assert seen.total() > count / 2
    assert min(seen[HONEST], seen[REQUEST_DIFFERS]) > count / 20
