# SPDX-License-Identifier: Apache-2.0
"""Finish reasons, chunks and parsers, between a real executor and its validator."""

import json

import pytest

from tests.support.answers import (
    CALL,
    HONEST,
    WEATHER,
    artifact_of,
    ask,
    check_honest,
    fraud,
    inconclusive,
    message_of,
    outcome,
)
from tests.support.documents import edited
from tests.support.front_ends import FORCED_CALL, WHOLE_MARKUP
from vllm.tool_parsers.hermes_tool_parser import Hermes2ProToolParser

TOOLS = {"tools": [{"type": "function", "function": WEATHER}], "max_tokens": 96}
REWRITTEN = inconclusive("response_rewritten", "unknown")
CALLS = {
    "hermes": CALL,
    "pythonic": '[weather(city="Oslo"), weather(city="Lima")]',
    "deepseek_v3": (
        "Sure<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
        '```json\n{"city": "Oslo"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>'
    ),
}


def calling(parser, **fields):
    """The random model spells the call with other tokens under each seed."""
    grammar = {"choice": [CALLS[parser]]}
    return ask(**TOOLS, structured_outputs=grammar, logit_bias=WHOLE_MARKUP, **fields)


def relabelled(response, reason):
    return edited(response, {"choices.0.finish_reason": reason})


def test_a_gateway_relabels_a_forced_call(front_ends):
    server, request = front_ends.parsing("hermes"), ask(**FORCED_CALL)
    (response,) = check_honest(server, [request])
    assert response["choices"][0]["finish_reason"] == "stop"
    result = server.validate(request, relabelled(response, "tool_calls"))
    assert outcome(result) == REWRITTEN
    assert result["distance"]["counts"]
    result = server.validate(request, relabelled(response, "length"))
    assert outcome(result) == fraud("finish_mismatch")


def test_a_gateway_relabels_a_reason_that_openai_lacks(front_ends):
    server, detection = front_ends(), {"max_pattern_size": 1, "min_count": 4}
    request = ask(allowed_token_ids=[260], repetition_detection=detection)
    response = relabelled(server.chat(request), "stop")
    assert outcome(server.validate(request, response)) == REWRITTEN


@pytest.mark.parametrize("interval", [1, 3, 7])
@pytest.mark.parametrize("parser", CALLS)
def test_a_stream_in_any_chunks(front_ends, parser, interval):
    requests = [
        calling(parser, seed=seed, stream=True, stream_interval=interval)
        for seed in range(8)
    ]
    streams = check_honest(front_ends.parsing(parser), requests)
    assert '"tool_calls": [{' in json.dumps(streams)


def test_a_parser_that_times_out_is_the_validators_trouble(front_ends, monkeypatch):
    server, request = front_ends.parsing("pythonic"), calling("pythonic")
    (response,) = check_honest(server, [request])
    assert message_of(response)["tool_calls"]
    monkeypatch.setenv("VLLM_TOOL_PARSE_REGEX_TIMEOUT_SECONDS", "0")
    result = server.validate(request, response)
    assert outcome(result) == inconclusive("validator_error", "validator")


def test_a_parser_that_fails_does_not_stop_stage_2(front_ends, monkeypatch):
    server, request = front_ends.parsing("hermes"), calling("hermes")
    response = server.chat(request)
    monkeypatch.setattr(Hermes2ProToolParser, "extract_tool_calls", None)
    result = server.validate(request, response)
    assert outcome(result) == inconclusive("validator_error", "validator")
    assert result["distance"]["counts"]


@pytest.mark.parametrize("fields", [{"top_k": 20}, {"top_p": 0.99}, {}], ids=str)
def test_stored_top_logprobs_are_not_taken_for_all_the_evidence(front_ends, fields):
    server, found = front_ends(), set()
    for seed in range(4):
        request = ask(**fields, seed=seed, temperature=2, max_tokens=24)
        tokens = artifact_of(server.chat(request))["positions"]
        for position in tokens:
            position["logprobs"] = dict(list(position["logprobs"].items())[:5])
        enforced = server.chat(request | {"enforced_tokens": {"tokens": tokens}})
        found.add(outcome(enforced["validation"]))
    assert found - {HONEST} == {inconclusive("partial_evidence", "unknown")}
