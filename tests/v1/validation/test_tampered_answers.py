# SPDX-License-Identifier: Apache-2.0
"""A real answer, changed in one way, gets the right verdict for the right reason."""

import copy

import pytest

from tests.support.answers import (
    CALL,
    FORCED_TOOL_USE,
    THINK,
    TOOL_USE,
    VOCAB_SIZE,
    artifact_of,
    ask,
    fraud,
    inconclusive,
    message_of,
    outcome,
    profile_of,
    swap_token,
)
from tests.support.documents import signed
from vllm.validation.wire.answer import read_answer
from vllm.validation.wire.answer_digest import answer_digest

REQUEST = ask(temperature=0.9, top_k=20)


@pytest.fixture(scope="module")
def honest(tiny_server):
    return tiny_server.chat(REQUEST)


@pytest.fixture
def response(honest):
    return copy.deepcopy(honest)


def put(response, path, value):
    *parents, last = [int(p) if p.isdigit() else p for p in path.split(".")]
    target = response if path.startswith("usage") else response["choices"][0]
    for name in parents:
        target = target[name]
    target[last] = value


def claim_to_have_run(server, request, response):
    put(response, "artifact.setup", artifact_of(server.chat(request))["setup"])


def test_a_swapped_token_skips_stage_2(tiny_server, response):
    swap_token(artifact_of(response)["positions"][4])
    result = tiny_server.validate(REQUEST, response)
    assert outcome(result) == fraud("replay_mismatch")
    assert (result["replay"]["fraud_position"], result["distance"]) == (4, None)


MALFORMED = inconclusive("malformed_evidence", "executor")


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("message.content", "Buy now.", fraud("text_mismatch")),
        ("message.content", None, fraud("text_mismatch")),
        ("message.reasoning", "Hmm.", fraud("text_mismatch")),
        ("finish_reason", "stop", fraud("finish_mismatch")),
        ("finish_reason", "abort", inconclusive("incomplete_stream", "unknown")),
        ("artifact.inference_id", "other", fraud("parameter_mismatch")),
        ("artifact.sampling.top_k", 19, fraud("parameter_mismatch")),
        ("artifact.sampling.min_p", "1e-9", inconclusive("defaults_differ", "unknown")),
        ("artifact.prompt_sha256", "0" * 64, inconclusive("prompt_differs", "unknown")),
        (
            "artifact.contract_version",
            "2.0",
            inconclusive("unknown_contract", "executor"),
        ),
        ("artifact.positions", [], inconclusive("missing_evidence", "executor")),
        ("artifact", None, inconclusive("missing_evidence", "executor")),
        ("artifact.positions.3.logprobs", None, MALFORMED),
        ("artifact.positions.3.token", "hello", MALFORMED),
        ("artifact.positions.3.token", "-1", MALFORMED),
    ],
)
def test_one_changed_field(tiny_server, response, path, value, expected):
    put(response, path, value)
    assert outcome(tiny_server.validate(REQUEST, response)) == expected


def test_another_model_than_the_servers_where_the_request_names_none(
    tiny_server, response
):
    put(response, "artifact.model", "larger")
    result = tiny_server.validate(REQUEST, response)
    assert outcome(result) == inconclusive("model_differs", "unknown")
    assert not result["distance"]["counts"]
    for request, options in (
        (REQUEST | {"model": "larger"}, {"model": tiny_server.model}),
        (REQUEST, {"profile": profile_of(tiny_server)}),
    ):
        assert tiny_server.validate(request, response, **options)["verdict"] == "honest"


@pytest.mark.parametrize("kind", ["prompt", "completion"])
def test_a_wrong_bill_is_proof_only_if_nobody_edited_it(tiny_server, response, kind):
    del response["usage"]["total_tokens"]
    response["usage"][f"{kind}_tokens"] += 3
    result = tiny_server.validate(REQUEST, response)
    assert outcome(result) == inconclusive("bill_differs", "unknown")
    assert result["findings"][0]["size"] == 3 and result["distance"]["counts"]
    body = {"request": REQUEST, "response": response}
    for unedited in signed(body), body | {"profile": profile_of(tiny_server)}:
        assert outcome(tiny_server.validate(**unedited)) == fraud("usage_mismatch")


@pytest.mark.parametrize("stages", [["replay"], ["distance"], None])
@pytest.mark.parametrize("token", ["hello", "-1", str(VOCAB_SIZE)])
@pytest.mark.parametrize("temperature", [0, 0.9])
def test_ids_that_are_not_ids_never_reach_the_engine(
    tiny_server, response, token, stages, temperature
):
    artifact = artifact_of(response)
    artifact["sampling"]["temperature"] = str(temperature)
    artifact["positions"][3] = {"token": token, "logprobs": {token: "0.0"}}
    before = tiny_server.metric("vllm:prompt_tokens_total")
    request = {**REQUEST, "temperature": temperature}
    assert outcome(tiny_server.validate(request, response, stages=stages)) == MALFORMED
    assert tiny_server.metric("vllm:prompt_tokens_total") == before


@pytest.mark.parametrize(
    ("finish_reason", "claimed_limit", "expected"),
    [
        ("stop", "12", fraud("finish_mismatch")),
        ("length", "12", fraud("finish_mismatch")),
        ("length", "6", inconclusive("setup_differs", "unknown")),
    ],
)
def test_an_answer_cut_short(tiny_server, finish_reason, claimed_limit, expected):
    short = tiny_server.chat({**REQUEST, "max_tokens": 6})
    put(short, "finish_reason", finish_reason)
    artifact_of(short)["setup"] |= {
        "max_tokens": claimed_limit,
        "request.max_tokens": "12",
    }
    assert outcome(tiny_server.validate(REQUEST, short)) == expected


def test_an_answer_that_runs_past_its_end(tiny_server, response):
    request = {**REQUEST, "stop": [message_of(response)["content"][5:9]]}
    claim_to_have_run(tiny_server, request, response)
    result = tiny_server.validate(request, response)
    assert outcome(result) == fraud("finish_mismatch")


def test_another_inferences_answer(tiny_server, response):
    put(response, "artifact.inference_id", "test-2")
    result = tiny_server.validate({**REQUEST, "inference_id": "test-2"}, response)
    assert outcome(result) == fraud("replay_mismatch")


def test_greedy_is_left_to_stage_2(tiny_server):
    request = ask(temperature=0)
    result = tiny_server.validate(request, tiny_server.chat(request), stages=["replay"])
    assert outcome(result) == inconclusive("greedy_needs_distance", "validator")


def test_a_token_that_the_grammar_forbids(tiny_server, response):
    request = {**REQUEST, "structured_outputs": {"regex": "[0-9]+"}}
    claim_to_have_run(tiny_server, request, response)
    result = tiny_server.validate(request, response)
    assert outcome(result) == inconclusive("token_not_allowed", "executor")


def test_a_request_beyond_the_validators_context(tiny_server, response):
    result = tiny_server.validate({**REQUEST, "max_tokens": 10_000}, response)
    assert outcome(result) == inconclusive("limit_exceeded", "validator")


def test_an_honest_executor_with_another_setup_is_not_fraud(server, parser_server):
    result = server.validate(ask(), parser_server.chat(ask()))
    assert outcome(result) == inconclusive("defaults_differ", "unknown")

    explicit = {**REQUEST, "repetition_penalty": 1}
    result = server.validate(explicit, parser_server.chat(explicit))
    assert outcome(result) == inconclusive("prompt_differs", "unknown")

    # The same prompt at last; but only this executor prints id 5, as <tool_call>.
    same = {**explicit, "messages": [{"role": "user", "content": "Hi"}]}
    same |= {**THINK, "truncate_prompt_tokens": 3, "truncation_side": "right"}
    same["logit_bias"] = {"5": 100}
    same["messages"].insert(0, {"role": "system", "content": "Hi"})
    result = server.validate(same, parser_server.chat(same))
    assert outcome(result) == inconclusive("setup_differs", "unknown")
    assert "reasoning_parser" in result["detail"]


@pytest.mark.parametrize(
    ("field", "change", "expected"),
    [
        ("content", lambda text: text + " Visit our casino.", fraud("text_mismatch")),
        ("reasoning", lambda text: "Visit our casino. " + text, fraud("text_mismatch")),
        (
            "content",
            lambda text: text + "\n",
            inconclusive("text_ambiguous", "unknown"),
        ),
        ("reasoning", lambda text: "", inconclusive("text_ambiguous", "unknown")),
    ],
)
def test_text_behind_a_parser(parser_server, field, change, expected):
    request = ask(**THINK, thinking_token_budget=3, max_tokens=8, ignore_eos=True)
    response = parser_server.chat(request)
    message_of(response)[field] = change(message_of(response)[field])
    assert outcome(parser_server.validate(request, response)) == expected


def test_a_relay_that_joins_a_stream_frames_no_one(parser_server):
    request = ask(**FORCED_TOOL_USE, stream=True, tool_choice="required")
    chunks = parser_server.chat(request)
    answer = read_answer(chunks)
    assert answer.message.tool_calls
    calls = [{"function": call._asdict()} for call in answer.message.tool_calls]
    choice = {
        "message": {**answer.message._asdict(), "tool_calls": calls},
        "finish_reason": answer.finish_reason,
        "artifact": artifact_of(chunks),
    }
    joined = {"choices": [choice], "usage": chunks[-1]["usage"]}
    result = parser_server.validate(request, joined, stages=["replay"])
    assert result["verdict"] == "honest"
    assert result["digest"] == answer_digest(answer).hex()


def test_changed_tool_arguments(parser_server):
    request = ask(**TOOL_USE, structured_outputs={"choice": [CALL]})
    response = parser_server.chat(request)
    message_of(response)["tool_calls"][0]["function"]["arguments"] = '{"city": "Kyiv"}'
    assert outcome(parser_server.validate(request, response)) == fraud("text_mismatch")
