# SPDX-License-Identifier: Apache-2.0
"""Gonka's calling convention, on the real engine."""

import pytest

from tests.support.answers import (
    EOS,
    FLOAT_NOISE,
    VOCAB_SIZE,
    artifact_of,
    ask,
    message_of,
    outcome,
    swap_token,
    tokens_of,
)
from tests.support.logprob_modes import top_logprobs
from tests.support.servers import CHAT

WITH_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


def enforce(request, tokens, **fields):
    return {**request, **WITH_IDS, "enforced_tokens": {"tokens": tokens}, **fields}


def bare(tokens):
    return [{"token": str(token)} for token in tokens]


def logprobs_of(response):
    return response["choices"][0]["logprobs"]["content"]


def test_an_ordinary_completion_of_those_tokens(tiny_server):
    request = ask(inference_id=None, logprobs=True, top_logprobs=3, **WITH_IDS)
    stock = tiny_server.chat(request)
    tokens = stock["choices"][0]["token_ids"]
    repeated = tiny_server.chat(enforce(request, bare(tokens), seed=8))
    assert message_of(repeated) == message_of(stock)
    assert repeated["usage"] == stock["usage"]
    for ours, theirs in zip(*map(top_logprobs, (repeated, stock)), strict=True):
        assert list(ours) == list(theirs)
        assert ours == pytest.approx(theirs, abs=FLOAT_NOISE)
    assert "validation" not in repeated


def test_top_tokens_are_listed_after_the_validators_own(tiny_server):
    request = ask(logprobs=True, top_logprobs=5, top_k=20, max_tokens=3)
    positions = artifact_of(tiny_server.chat(request))["positions"]
    wanted = [list(position["logprobs"])[-2:] for position in positions]
    tokens = [
        {"token": position["token"], "top_tokens": top}
        for position, top in zip(positions, wanted, strict=True)
    ]
    reported = logprobs_of(tiny_server.chat(enforce(request, tokens)))
    for position, top, entry in zip(positions, wanted, reported, strict=True):
        listed = {t: float(value) for t, value in position["logprobs"].items()}
        likeliest = sorted(listed, key=listed.get, reverse=True)[:5]
        got = {
            t["token"].partition(":")[2]: t["logprob"] for t in entry["top_logprobs"]
        }
        expected = {t: listed[t] for t in (position["token"], *likeliest, *top)}
        assert list(got) == list(expected)
        assert got == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("tokens", "fields", "finish_reason"),
    [
        ([260, EOS], {}, "stop"),
        ([260, EOS, 260], {}, "length"),
        ([260, 260, 260], {"stop": ["the"], "max_tokens": 1}, "length"),
        ([260, 260], {"structured_outputs": {"regex": "[0-9]+"}}, "length"),
    ],
)
def test_nothing_ends_them_early(tiny_server, tokens, fields, finish_reason):
    (choice,) = tiny_server.chat(enforce(ask(**fields), bare(tokens)))["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == (tokens, finish_reason)


def test_the_other_kinds_of_logprobs(tiny_server):
    fields = {"prompt_logprobs": 1, "logprobs": True, "logprob_token_ids": [9, 5]}
    request = ask(inference_id=None, max_tokens=2, **fields, **WITH_IDS)
    stock = tiny_server.chat(request)
    repeated = tiny_server.chat(
        enforce(request, bare(stock["choices"][0]["token_ids"]))
    )
    for ours, theirs in zip(*map(top_logprobs, (repeated, stock)), strict=True):
        assert ours == pytest.approx(theirs, abs=FLOAT_NOISE)
    ours, theirs = (list(map(set, r["prompt_logprobs"][1:])) for r in (repeated, stock))
    assert ours == theirs


def test_messages_in_parts(tiny_server):
    parts = [{"type": "text", "text": "Hi"}]
    messages = [{"role": role, "content": parts} for role in ("assistant", "user")]
    request = ask(messages=messages, max_tokens=2)
    response = tiny_server.chat(request)
    repeated = tiny_server.chat(enforce(request, artifact_of(response)["positions"]))
    assert repeated["usage"] == response["usage"]
    assert repeated["validation"]["verdict"] == "honest"


@pytest.mark.parametrize("fields", [{}, {"structured_outputs": {"regex": "[0-9]+"}}])
def test_they_can_be_streamed(tiny_server, fields):
    chunks = tiny_server.chat(
        enforce(ask(stream=True, **fields), bare(["token_id:260", 335]))
    )
    ids = [t for chunk in chunks for t in chunk["choices"][0].get("token_ids") or ()]
    assert ids == [260, 335]


@pytest.mark.parametrize(
    "fields", [{"top_k": 20, "top_p": 0.9}, {}, {"temperature": 0}]
)
def test_validation_is_the_endpoints(tiny_server, fields):
    request = ask(**fields)
    response = tiny_server.chat(request)
    positions = artifact_of(response)["positions"]
    floats = [
        {**p, "logprobs": {k: float(v) for k, v in p["logprobs"].items()}}
        for p in positions
    ]
    repeated = tiny_server.chat(enforce(request, floats))
    assert repeated["choices"][0]["token_ids"] == tokens_of(response)
    ours, endpoints = repeated["validation"], tiny_server.validate(request, response)
    assert outcome(ours) == outcome(endpoints) == ("honest", None, None)
    assert ours["replay"] == endpoints["replay"]
    own, theirs = (each["distance"].pop("fit") for each in (ours, endpoints))
    assert ours["distance"] == pytest.approx(endpoints["distance"], abs=1e-4)
    for source, errors in theirs["errors"].items():
        found = own["errors"][source]["of_sizes"]
        assert found == pytest.approx(errors["of_sizes"], rel=0.01, abs=0.1)


@pytest.mark.parametrize("fields", [{"top_k": 20}, {}])
def test_validation_sees_a_swapped_token(tiny_server, fields):
    request = ask(**fields)
    positions = artifact_of(tiny_server.chat(request))["positions"]
    swap_token(positions[0])
    validation = tiny_server.chat(enforce(request, positions))["validation"]
    assert validation["verdict"] == "fraud"
    assert validation["replay"]["fraud_position"] == 0


def test_an_executor_that_cuts_its_list_at_64_is_not_fraud(server):
    """As Gonka's does, under 1.0.0, where ours would use 1.1.0."""
    cut = server.chat(ask(top_k=64, top_p=0.8, max_tokens=32))
    request = ask(top_k=100, top_p=0.8, max_tokens=32)
    repeated = server.chat(enforce(request, artifact_of(cut)["positions"]))
    assert repeated["validation"]["verdict"] == "honest"


@pytest.mark.parametrize(
    "tokens",
    [
        [],
        bare(["hello"]),
        bare([-1]),
        bare([VOCAB_SIZE]),
        [{"token": "1", "top_tokens": [str(VOCAB_SIZE)]}],
        bare([1] * 512),
    ],
)
def test_bad_tokens_are_refused(tiny_server, tokens):
    reply = tiny_server.post(CHAT, enforce(ask(), tokens))
    assert reply.status_code == 400
    assert "enforced_tokens" in reply.text


@pytest.mark.parametrize(
    ("tokens", "fields", "blames_executor"),
    [
        ([VOCAB_SIZE], {}, True),
        ([1] * 512, {}, False),
        ([1], {"n": 2}, False),
        ([1], {"max_tokens": 9999}, False),
        ([1], {"use_beam_search": True}, False),
    ],
)
def test_only_the_executors_fault_names_the_param(
    tiny_server, tokens, fields, blames_executor
):
    error = tiny_server.post(CHAT, enforce(ask(**fields), bare(tokens))).json()["error"]
    assert (error["param"] == "enforced_tokens") == blames_executor
