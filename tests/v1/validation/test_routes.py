# SPDX-License-Identifier: Apache-2.0
"""Completions, responses and several choices, through the stock openai client."""

import copy
import json

import openai
import pytest

from tests.support.answers import (
    EOS,
    HONEST,
    THINK,
    WEATHER,
    ask,
    fraud,
    inconclusive,
    outcome,
    profile_of,
    swap_token,
)
from tests.v1.validation.cli_runner import check, save, validate
from tests.v1.validation.go_command import go_verify
from vllm_verify.wire.routes import Route

DRAW = {"inference_id": "route-1", "seed": 7, "top_k": 20}
CHOICES = ask(n=3, max_tokens=8)
COMPLETION = {**DRAW, "prompt": "Once upon a time", "max_tokens": 8}
RESPONSE = {**DRAW, "input": "Tell me about foxes.", "max_output_tokens": 8}
CALLING = {
    **RESPONSE,
    **THINK,
    "thinking_token_budget": 1,
    "tools": [{"type": "function", **WEATHER, "strict": True}],
    "tool_choice": {"type": "function", "name": "weather"},
    "parallel_tool_calls": False,
    "logit_bias": {"6": 40},
    "temperature": 0.1,
    "max_output_tokens": 64,
}


def through_the_client(server, request):
    """What a user of the client would save."""
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key)
    route, name = {
        Route.CHAT: (client.chat.completions, "messages"),
        Route.COMPLETIONS: (client.completions, "prompt"),
        Route.RESPONSES: (client.responses, "input"),
    }[Route.of(request)]
    named = {name: request[name], "stream": request.get("stream", False)}
    reply = route.create(model=server.model, **named, extra_body=request)
    if request.get("stream"):
        return [chunk.model_dump(warnings=False) for chunk in reply]
    return reply.model_dump(warnings=False)


def check_honest_everywhere(server, request):
    request = {**request, "model": server.model}
    response = through_the_client(server, request)
    result = server.validate(request, response)
    assert outcome(result) == HONEST and result["text_checked"], result["detail"]
    in_go = go_verify(json.dumps({"request": request, "response": response}).encode())
    for name in "verdict", "digest", "unchecked":
        assert in_go[name] == result[name]
    return response, result


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "request_",
    [
        CHOICES,
        {**CHOICES, "stop": ["e "], "logprobs": True, "return_token_ids": True},
        COMPLETION,
        {**COMPLETION, "echo": True, "n": 2, "logprobs": 2},
        {**COMPLETION, "prompt": [260, 335], "echo": True, "stop": ["."]},
        {**COMPLETION, "prompt": ["Hi"], "echo": True, "return_token_ids": True},
        RESPONSE,
        {**RESPONSE, "instructions": "Be brief.", "logit_bias": {str(EOS): 100}},
    ],
)
def test_honest_answers(server, request_, stream):
    _, result = check_honest_everywhere(server, {**request_, "stream": stream})
    assert len(result.get("choices", [0])) == request_.get("n", 1)


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_function_calls(parser_server, stream):
    request = {**CALLING, "stream": stream}
    response, _ = check_honest_everywhere(parser_server, request)
    final = response[-1]["response"] if stream else response
    assert {"reasoning", "function_call"} <= {item["type"] for item in final["output"]}

    final["output"][-1]["arguments"] = '{"city": "Buy now"}'
    assert parser_server.validate(request, response)["verdict"] != "honest"


def test_choice_0_is_the_single_answer_and_no_stream_is_shared(tiny_server):
    def tokens(response):
        lists = (choice["artifact"]["positions"] for choice in response["choices"])
        return [tuple(position["token"] for position in each) for each in lists]

    request = {**CHOICES, "temperature": 1.5}
    several = tokens(tiny_server.chat(request))
    assert several[:1] == tokens(tiny_server.chat({**request, "n": 1}))
    assert len({*several, *tokens(tiny_server.chat({**request, "seed": 8}))}) == 6


def test_a_copied_choice_is_caught(tiny_server):
    response = tiny_server.chat(CHOICES)
    copied = response["choices"][2] = copy.deepcopy(response["choices"][1]) | {
        "index": 2
    }
    result = tiny_server.validate(CHOICES, response)
    assert outcome(result) == fraud("parameter_mismatch")
    assert [each["verdict"] for each in result["choices"]] == [
        "honest",
        "honest",
        "fraud",
    ]
    copied["artifact"]["seed_domain"] = "vllm-choice-seed-v1/2"
    assert outcome(tiny_server.validate(CHOICES, response)) == fraud("replay_mismatch")


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    elif value not in (None, ""):
        yield path, value


# What a client is shown or billed by.
DELIVERED = {
    *("text", "content", "delta", "finish_reason", "token", "inference_id", "seed"),
    *("prompt_tokens", "completion_tokens", "input_tokens", "output_tokens"),
    *("total_tokens", "seed_domain", "prompt_sha256"),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "request_",
    [
        {**CHOICES, "n": 2, "max_tokens": 2},
        {**COMPLETION, "echo": True, "max_tokens": 2},
        {**RESPONSE, "max_output_tokens": 2},
    ],
    ids=["choices", "completion", "response"],
)
def test_no_change_to_what_is_delivered_passes(tiny_server, request_, stream):
    request = {**request_, "stream": stream}
    honest, changed = tiny_server.chat(request), []
    for path, value in leaves(honest):
        # A piece's own count stands in only for a `usage` that is lost.
        if path[-1] in DELIVERED and path[-2:] != ("artifact", "prompt_tokens"):
            parent = response = copy.deepcopy(honest)
            for key in path[:-1]:
                parent = parent[key]
            parent[path[-1]] = value + (1 if isinstance(value, int) else "1")
            changed.append((path, response))
    assert len(changed) >= 8
    for path, response in changed:
        result = tiny_server.validate(request, response, stages=["replay"])
        assert result["verdict"] != "honest", path


def test_a_response_that_lies_about_its_end(tiny_server):
    response = tiny_server.chat(RESPONSE) | {"status": "completed"}
    assert outcome(tiny_server.validate(RESPONSE, response)) == fraud("finish_mismatch")


@pytest.mark.parametrize("request_", [COMPLETION, RESPONSE])
def test_a_pin_holds_on_every_route(tiny_server, request_):
    check_honest_everywhere(
        tiny_server, {**request_, "profile": profile_of(tiny_server)}
    )
    reply = tiny_server.post(Route.of(request_), {**request_, "profile": "0" * 64})
    assert reply.status_code == 409


def test_another_prompt(tiny_server):
    result = tiny_server.validate(
        {**COMPLETION, "prompt": "Twice"}, tiny_server.chat(COMPLETION)
    )
    assert outcome(result) == inconclusive("prompt_differs", "unknown")


@pytest.mark.parametrize(
    "request_",
    [
        {**CHOICES, "return_token_ids": True},
        {**COMPLETION, "return_token_ids": True, "n": 2, "stream": True},
        {**RESPONSE, "temperature": 0.5},
    ],
)
def test_the_stock_draw_on_every_route(server, request_):
    request = {**request_, "inference_id": None}
    result = server.validate(request, server.chat(request), draw="vllm")
    assert outcome(result) == HONEST, result["detail"]


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({**COMPLETION, "prompt": ["a", "b"]}, "several prompts"),
        ({**COMPLETION, "use_beam_search": True}, "beam search"),
        ({**COMPLETION, "enforced_tokens": {}}, "only on /v1/chat/completions"),
        ({**RESPONSE, "previous_response_id": "resp_1"}, "stored conversation"),
        ({**RESPONSE, "conversation": "conv_1"}, "stored conversation"),
        ({**RESPONSE, "tools": [{"type": "web_search_preview"}]}, "built-in tools"),
    ],
)
def test_what_has_no_fixed_input_is_refused(tiny_server, request_, cause):
    reply = tiny_server.post(Route.of(request_), {**request_, "stream": True})
    assert reply.status_code == 400 and cause in reply.text


def test_the_command(tiny_server, tmp_path):
    requests = CHOICES, {**COMPLETION, "stream": True}, {**RESPONSE, "seed": 8}
    records = [{"request": r, "response": tiny_server.chat(r)} for r in requests]
    path, report = save(tmp_path, *records), tmp_path / "report.html"
    run = check(
        path, "--url", tiny_server.url, "--api-key", tiny_server.key, "--report", report
    )
    assert run.verdicts == [(1, "honest"), (2, "honest"), (3, "honest")]
    assert run.summary["executors"][0]["pooled"] == 5
    assert report.read_text().count("shaded by") == 3

    swap_token(records[0]["response"]["choices"][2]["artifact"]["positions"][1])
    run = validate("explain", save(tmp_path, records[0]), "--json")
    assert (run.status, run.objects[0]["draw"]["verdict"]) == (1, "fraud")
