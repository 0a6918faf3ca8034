# SPDX-License-Identifier: Apache-2.0
"""The draws `vllm` and `any`, on the real engine."""

import copy
import json
from functools import reduce
from operator import getitem

import pytest

from tests.support.answers import (
    HONEST,
    THINK,
    VOCAB_SIZE,
    ask,
    fraud,
    inconclusive,
    outcome,
    profile_of,
)
from tests.support.servers import VALIDATE
from tests.support.traffic import stock_requests
from tests.v1.validation.cli_runner import check, save, validate
from vllm.validation.seeds import derive_stock_seed

REQUEST = ask(inference_id=None, temperature=1.0, max_tokens=48, return_token_ids=True)


@pytest.fixture(scope="module")
def honest(server):
    return server.chat(REQUEST)


@pytest.fixture
def response(honest):
    return copy.deepcopy(honest)


def as_text(response):
    (choice,) = response["choices"]
    kept = {name: choice[name] for name in ("message", "finish_reason")}
    return {"choices": [kept], "usage": response["usage"]}


def with_tokens(server, request, tokens):
    """The answer of an executor that picked these, with all else in order."""
    enforced = {"tokens": [{"token": str(token)} for token in tokens]}
    return server.chat({**request, "enforced_tokens": enforced})


@pytest.mark.parametrize(
    "is_pinned", [pytest.param(False, marks=pytest.mark.slow), True]
)
def test_the_whole_grid_is_honest(server, is_pinned):
    requests = stock_requests(f"grid {is_pinned}", 33, 8)
    responses = server.chat_all(requests)
    pin = {"profile": profile_of(server)} if is_pinned else {}
    # Under wider noise, another sampler may fit so few tokens as well.
    pin |= {"draw": "vllm", "policy": "default"}
    results = server.validate_all(requests, responses, **pin)
    for request, result in zip(requests, results, strict=True):
        assert outcome(result) == HONEST, (request, result["detail"])
        assert result["draw"] == "vllm" and result["text_checked"]
        assert result["distance"]["draw_gap"] < 1e-3


def test_the_missing_id_points_to_the_other_draws(server, response):
    reply = server.post(VALIDATE, {"request": REQUEST, "response": response})
    assert reply.status_code == 400
    assert "`vllm` or `any`" in reply.text


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"draw": "other"}, "`draw` must be"),
        ({"draw": "vllm", "request": {**REQUEST, "seed": None}}, "needs a `seed`"),
        ({"draw": "any", "model": 1}, "`model` must be"),
    ],
)
def test_bad_options_are_refused(server, response, body, cause):
    reply = server.post(VALIDATE, {"request": REQUEST, "response": response, **body})
    assert reply.status_code == 400 and cause in reply.text


def test_another_seed_convicts_only_under_a_pin(server, response):
    request = {**REQUEST, "seed": derive_stock_seed(7, "chain-1")}
    free = server.validate(request, response, draw="vllm")
    assert outcome(free) == inconclusive("draw_differs", "unknown")
    assert free["distance"]["log10_evidence_as_asked"] > 6
    pinned = server.validate(request, response, draw="vllm", profile=profile_of(server))
    assert outcome(pinned) == fraud("distance_exceeded")

    weak = server.validate(request, response, draw="any")
    assert outcome(weak) == HONEST
    assert {"request.seed", "request.temperature"} <= set(weak["unchecked"])


@pytest.mark.parametrize("draw", ["vllm", "any"])
@pytest.mark.parametrize("temperature", [0, 1.0])
def test_tokens_that_no_sampler_gives_are_fraud(server, draw, temperature):
    request = {**REQUEST, "temperature": temperature}
    response = with_tokens(server, request, range(5000, 5048))
    result = server.validate(request, response, draw=draw)
    assert outcome(result) == fraud("distance_exceeded")


def test_an_unknown_default_does_not_convict(server):
    request = {k: v for k, v in REQUEST.items() if k != "temperature"}
    hot = server.chat({**request, "temperature": 1.8, "presence_penalty": 1.5})
    result = server.validate(request, hot, draw="any")
    assert outcome(result) == inconclusive("defaults_differ", "unknown")


@pytest.mark.parametrize(
    ("fields", "source"),
    [
        ({"return_tokens_as_token_ids": True, "logprobs": True}, "logprobs"),
        ({"logprobs": True, "top_logprobs": 5}, "logprobs"),
        ({"stream": True, "stream_options": {"include_usage": True}}, "text"),
        ({}, "text"),
    ],
)
def test_each_source_of_tokens(server, fields, source):
    request = {**REQUEST, "return_token_ids": False, "temperature": 0.7, **fields}
    result = server.validate(request, server.chat(request), draw="vllm")
    assert (outcome(result), result["token_source"]) == (HONEST, source)
    assert "request.prompt" in result["unchecked"]


def test_tokens_that_are_not_canonical_are_no_fraud(server, response):
    request = {**REQUEST, "temperature": 0}
    letters = with_tokens(server, request, range(81, 105))
    result = server.validate(request, as_text(letters), draw="any")
    assert result["verdict"] == "inconclusive" and result["fault"] == "unknown"


@pytest.mark.parametrize("fields", [{}, {"include_reasoning": False}])
def test_reasoning_is_no_fraud_shown_or_hidden(parser_server, fields):
    request = {**REQUEST, **THINK, "thinking_token_budget": 12, **fields}
    response = parser_server.chat(request)
    for form in response, as_text(response):
        result = parser_server.validate(request, form, draw="vllm")
        assert result["verdict"] != "fraud", result["detail"]
    if not fields:
        assert outcome(parser_server.validate(request, response, draw="vllm")) == HONEST


def test_reported_logprobs_are_scored(server):
    request = {**REQUEST, "logprobs": True, "top_logprobs": 5}
    response = server.chat(request)
    assert server.validate(request, response, draw="vllm")["distance"]["mae"] < 1e-2
    for position in response["choices"][0]["logprobs"]["content"]:
        for rank, entry in enumerate(position["top_logprobs"]):
            entry["logprob"] -= 2 * rank
    result = server.validate(request, response, draw="vllm", policy="default")
    assert outcome(result) == inconclusive("distance_suspect", "unknown")


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        (("prompt_token_ids", 3), 9, inconclusive("prompt_differs", "unknown")),
        (
            ("choices", 0, "token_ids", 0),
            VOCAB_SIZE,
            inconclusive("malformed_evidence", "executor"),
        ),
    ],
)
def test_one_changed_field(server, response, path, value, expected):
    reduce(getitem, path[:-1], response)[path[-1]] = value
    result = server.validate(REQUEST, response, draw="vllm")
    assert outcome(result) == expected


@pytest.mark.parametrize(
    ("path", "value", "pinned", "free", "findings"),
    [
        (
            ("choices", 0, "message", "content"),
            "Buy now.",
            "text_mismatch",
            "text_differs",
            ["wording"],
        ),
        (("usage", "total_tokens"), 900, "usage_mismatch", None, ["total"]),
        (("choices", 0, "finish_reason"), "stop", "finish_mismatch", None, []),
    ],
)
def test_only_a_pin_makes_a_mismatch_proof(
    server, response, path, value, pinned, free, findings
):
    reduce(getitem, path[:-1], response)[path[-1]] = value
    result = server.validate(REQUEST, response, draw="vllm", profile=profile_of(server))
    assert outcome(result) == fraud(pinned)
    result = server.validate(REQUEST, response, draw="vllm")
    assert outcome(result) == (inconclusive(free, "unknown") if free else HONEST)
    assert [each["kind"] for each in result.get("findings", ())] == findings


def test_a_prompt_of_another_length(server, response):
    other = {**REQUEST, "messages": ask("Hi")["messages"]}
    result = server.validate(other, as_text(response), draw="any")
    assert outcome(result) == inconclusive("prompt_differs", "unknown")
    assert not result["distance"]["counts"]


def test_releases_truncate_to_other_prompts_of_one_length(front_ends):
    server = front_ends()
    request = REQUEST | {"truncate_prompt_tokens": 6, "add_special_tokens": True}
    request |= {"temperature": 0, "truncation_side": "left"}
    other = server.chat(request | {"truncation_side": "right"})
    del other["prompt_token_ids"]
    result = server.validate(request, other, draw="vllm")
    assert outcome(result) == inconclusive("prompt_differs", "unknown")
    result = server.validate(request, other, draw="vllm", profile=profile_of(server))
    assert outcome(result) == fraud("distance_exceeded")


@pytest.mark.parametrize("stream", [False, True])
def test_the_logprobs_of_a_completion_are_scored(tiny_server, stream):
    request = {"prompt": "Once", "seed": 1, "max_tokens": 12, "logprobs": 5}
    request |= {"return_token_ids": True, "stream": stream}
    result = tiny_server.validate(request, tiny_server.chat(request), draw="vllm")
    assert outcome(result) == HONEST and result["distance"]["mae"] < 1e-2


def test_the_digest_covers_the_request_and_the_text(server, response):
    def digest(request):
        return server.validate(request, response, draw="vllm", stages=["replay"])[
            "digest"
        ]

    first = digest(REQUEST)
    assert (
        digest(dict(reversed(REQUEST.items())))
        == first
        != digest(REQUEST | {"seed": 8})
    )
    response["choices"][0]["message"]["content"] += "!"
    assert digest(REQUEST) != first


def test_the_command(server, response, tmp_path):
    """Two answers share a seed, so only one of them is pooled."""
    other = {**REQUEST, "messages": ask("Hi")["messages"]}
    pairs = (REQUEST, response), (other, server.chat(other))
    path = save(
        tmp_path,
        *({"request": q | {"model": "acme/x"}, "response": r} for q, r in pairs),
    )
    options = "--draw", "vllm", "--url", server.url, "--api-key", server.key
    assert "does not exist" in check(path, *options).out

    report = tmp_path / "report.html"
    run = check(path, *options, "--model", server.model, "--report", report)
    assert run.verdicts == [(1, "honest"), (2, "honest")]
    (executor,) = run.summary["executors"]
    assert (executor["pooled"], executor["repeated"]) == (1, 1)
    assert "draw vllm" in report.read_text()
    assert "needs --url" in validate("check", path, "--draw", "any").err


@pytest.mark.slow
def test_calibrate(server, tmp_path):
    requests = [{**REQUEST, "seed": seed} for seed in range(30)]
    pairs = zip(requests, server.chat_all(requests), strict=True)
    path = save(tmp_path, *({"request": q, "response": r} for q, r in pairs))
    output, at = (
        tmp_path / "policy.json",
        ("--url", server.url, "--api-key", server.key),
    )
    run = validate("calibrate", path, "--draw", "vllm", "--output", output, *at)
    assert run.status == 0, run.err
    assert json.loads(output.read_text())["noise"]["nats"] < 0.13
