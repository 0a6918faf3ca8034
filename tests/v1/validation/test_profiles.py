# SPDX-License-Identifier: Apache-2.0
"""Profiles, and what pinning one does to executor and validator."""

import hashlib
import json
from collections import Counter

import openai
import pytest

from tests.support.answers import (
    CALL,
    WEATHER,
    ask,
    check_honest,
    fraud,
    inconclusive,
    outcome,
    profile_of,
)
from tests.support.documents import edited
from tests.support.replayed_client import completion_of, stream_of
from tests.support.servers import CHAT, VALIDATE
from tests.v1.validation import fuzzing


def test_the_hash_is_of_the_fields(tiny_server):
    profile = tiny_server.send("GET", "/v1/validation/profile").json()
    text = json.dumps(profile["fields"], sort_keys=True, separators=(",", ":"))
    assert hashlib.sha256(text.encode()).hexdigest() == profile["sha256"]


def test_only_what_shapes_an_answer_is_in_it(front_ends):
    shaping = [
        front_ends(),
        front_ends.parsing("hermes"),
        front_ends.parsing("pythonic"),
        front_ends("--chat-template", "{{ messages[0].content }}"),
        front_ends("--default-chat-template-kwargs", '{"think": true}'),
        front_ends("--response-role", "bot"),
    ]
    assert len(set(map(profile_of, shaping))) == len(shaping)
    assert profile_of(front_ends("--enable-force-include-usage")) == profile_of(
        shaping[0]
    )


@pytest.mark.parametrize("stream", [False, True])
def test_an_executor_with_another_profile_refuses_first(front_ends, stream):
    server, other = front_ends(), front_ends.parsing("hermes")
    request = ask(profile=profile_of(server), stream=stream)
    check_honest(server, [request])
    before = other.metric("vllm:prompt_tokens_total")
    reply = other.post(CHAT, request)
    assert reply.status_code == 409
    assert reply.json()["profile"]["sha256"] == profile_of(other)
    assert other.metric("vllm:prompt_tokens_total") == before


@pytest.mark.parametrize(
    "fields", [{}, {"tools": [{"type": "function", "function": WEATHER}]}]
)
def test_a_validator_with_another_profile_blames_itself(front_ends, fields):
    executor = front_ends.parsing("hermes")
    request = ask(profile=profile_of(executor), **fields)
    result = front_ends().validate(request, executor.chat(request))
    assert outcome(result) == inconclusive("profile_differs", "validator")


def test_two_pins_must_agree(front_ends):
    request = ask(profile="a" * 64)
    body = {"request": request, "response": {}, "profile": "b" * 64}
    assert front_ends().post(VALIDATE, body).status_code == 400


@pytest.mark.parametrize(
    ("received", "expected"),
    [
        ({"temperature": 0.5}, fraud("parameter_mismatch")),
        ({"top_k": 3}, fraud("parameter_mismatch")),
        ({"seed": 8}, fraud("parameter_mismatch")),
        ({"max_tokens": 6}, fraud("finish_mismatch")),
        ({"logit_bias": {"260": 100}}, fraud("distance_exceeded")),
        ({"bad_words": ["zzz"]}, inconclusive("request_differs", "executor")),
    ],
    ids=str,
)
def test_under_a_pin_a_rewrite_is_the_executors(front_ends, received, expected):
    server, request = front_ends(), ask(temperature=1)
    response = server.chat(request | received)
    assert server.validate(request, response)["fault"] == "unknown"
    assert outcome(server.validate(request, response, profile=profile_of(server))) == (
        expected
    )


def test_a_template_that_reads_the_clock_excuses_another_prompt(front_ends):
    server = front_ends("--chat-template", "{{ strftime_now('%Y') }} {{ messages }}")
    request = ask(profile=profile_of(server))
    response = edited(server.chat(request), {"choices.0.artifact.prompt_sha256": "0"})
    result = server.validate(request, response)
    assert outcome(result) == inconclusive("prompt_unstable", "unknown")


def delivered(text, stream):
    """What an application acts on. None if the client raises, and misleads nobody."""
    try:
        if stream:
            with stream_of(text) as events:
                completion = events.get_final_completion()
        else:
            completion = completion_of(text)
        (choice,) = completion.choices
        message, usage = choice.message, completion.usage
        calls = [(c.function.name, c.function.arguments) for c in message.tool_calls]
        others = [getattr(message, name, None) for name in ("reasoning", "refusal")]
        texts = [
            text or None for text in (message.content, *others, message.annotations)
        ]
        billed = usage.prompt_tokens, usage.completion_tokens
        return texts, calls, choice.finish_reason, billed
    except (openai.OpenAIError, AssertionError, AttributeError, TypeError, ValueError):
        return None


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize("count", [100, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("stream", [False, True])
def test_under_a_pin_no_change_has_an_excuse_or_misleads(front_ends, stream, count):
    server = front_ends.parsing("hermes")
    request = ask(
        profile=profile_of(server),
        tools=[{"type": "function", "function": WEATHER}],
        structured_outputs={"choice": [f"Wait.{CALL}"]},
        top_k=3,
        max_tokens=96,
        stream=stream,
    )
    view = delivered(server.post(CHAT, request).text, stream)
    assert view
    response, seen = server.chat(request), Counter()
    changes = fuzzing.event_streams if stream else fuzzing.damaged_json
    for name, text in changes(response, count, count):
        result = server.validate(request, text)
        seen[result["fault"]] += 1
        if result["fault"] in ("unknown", "validator"):
            assert result["reason"] == "incomplete_stream", (name, result["detail"])
        if result["verdict"] == "honest":
            assert delivered(text, stream) in (view, None), (name, text)
    assert min(seen[None], seen["executor"]) > count / 10
