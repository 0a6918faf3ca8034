# SPDX-License-Identifier: Apache-2.0
"""The real engine draws by the contract, whatever happens to a request."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.answers import (
    artifact_of,
    ask,
    check_honest,
    message_of,
    mixed_requests,
    tokens_of,
)
from tests.support.servers import CHAT
from vllm.entrypoints.openai.validation_sampling import verify_position
from vllm.v1.sample.deterministic_utils import position_seed
from vllm.validation.cases import read_contract_request
from vllm.validation.replay import draw_rule
from vllm.validation.wire.answer import read_answer


@pytest.mark.slow
def test_2000_positions_in_mixed_batches_replay(server):
    requests = mixed_requests("replay", 52, 40)
    stock = ask(inference_id=None, seed=None, max_tokens=40, top_p=0.9)
    batch = [r for i, x in enumerate(requests) for r in [x, stock][: 1 + (i % 8 == 0)]]
    answered = zip(batch, server.chat_all(batch), strict=True)
    responses = [response for request, response in answered if request is not stock]
    check_honest(server, requests, responses)

    # Again by the decimal specification, which shares no code with the engine's draw.
    seen = set()
    for request, response in zip(requests, responses, strict=True):
        sent, artifact = read_contract_request(request), read_answer(response).artifact
        rule = draw_rule(sent, artifact)
        for index, (token, logprobs) in enumerate(artifact.positions):
            result = verify_position(
                logprobs,
                position_seed(sent.base_seed, index),
                *(rule.temperature, rule.top_p, rule.top_k, rule.min_p),
                token,
                contract_version=artifact.contract_version,
            )
            assert result.verdict == "honest"
            seen.add((artifact.contract_version, token in logprobs))
    assert sum(len(tokens_of(response)) for response in responses) >= 2000
    assert seen == {("1.0.0", True), ("1.1.0", True), ("1.1.0", False)}


def test_the_artifact_holds_resolved_values(tiny_server):
    request = ask(temperature=0.001, top_k=20, top_p=1, presence_penalty=0.5)
    (response,) = check_honest(tiny_server, [request])
    artifact = artifact_of(response)
    assert (artifact["inference_id"], artifact["seed"]) == ("test-1", "7")
    assert artifact["sampling"] == {
        "temperature": "0.01",
        "top_k": 20,
        "top_p": None,
        "min_p": None,
        "presence_penalty": "0.5",
    }
    assert {len(position["logprobs"]) for position in artifact["positions"]} == {20}


def test_a_greedy_answer_is_stock_and_lists_five(server):
    (response,) = check_honest(server, [ask(temperature=0, top_k=3)])
    stock = server.chat(ask(temperature=0, inference_id=None))
    assert message_of(response) == message_of(stock)
    assert "artifact" not in stock["choices"][0]
    artifact = artifact_of(response)
    assert artifact["contract_version"] == "1.0.0"
    assert {len(position["logprobs"]) for position in artifact["positions"]} == {5}


def test_seeds_at_the_edges(tiny_server):
    seeds = [0, None, -1, 2**53 + 1, 2**63 - 1, -(2**63)]
    responses = check_honest(tiny_server, [ask(seed=seed) for seed in seeds])
    assert [artifact_of(r)["seed"] for r in responses] == [str(s or 0) for s in seeds]
    assert tokens_of(responses[0]) == tokens_of(responses[1]) != tokens_of(responses[2])
    assert tiny_server.post(CHAT, ask(seed=2**63)).status_code == 400


def test_the_id_changes_the_answer_and_neighbours_do_not(server):
    request = ask(temperature=1.0, top_k=20)
    alone = server.chat(request)
    neighbours = [ask(inference_id=None, seed=None), ask(top_k=1)]
    crowded, *_, other = server.chat_all(
        [request, *neighbours, {**request, "inference_id": "test-2"}]
    )
    assert tokens_of(alone) == tokens_of(crowded) != tokens_of(other)


def test_a_stream_sends_the_same_artifact_in_pieces(tiny_server):
    whole = tiny_server.chat(ask())
    streams = [
        ask(stream=True),
        ask(stream=True, stream_interval=5, stream_options={"include_usage": True}),
    ]
    digest = tiny_server.validate(ask(), whole)["digest"]
    for request in streams:
        chunks = tiny_server.chat(request)
        check_honest(tiny_server, [request], [chunks])
        assert artifact_of(chunks) == artifact_of(whole)
        assert tiny_server.validate(request, chunks)["digest"] == digest
        assert json.dumps(chunks).count("contract_version") == 1


def test_chunked_prefill_and_prefix_caching(server):
    request = ask("Count with me. " + "One, two, three, four. " * 35)
    before = server.metric("vllm:prefix_cache_hits_total")
    cold = server.chat(request)
    assert cold["usage"]["prompt_tokens"] > 2 * 128
    warm = server.chat(request)
    assert server.metric("vllm:prefix_cache_hits_total") > before
    check_honest(server, [request, request], [cold, warm])


@pytest.mark.slow
def test_preemption_under_async_scheduling(parser_server):
    before = parser_server.metric("vllm:num_preemptions_total")
    requests = mixed_requests("preempt", 10, 64)
    responses = parser_server.chat_all(requests)
    assert parser_server.metric("vllm:num_preemptions_total") > before
    check_honest(parser_server, requests, responses)


def test_an_abort_harms_no_one(server):
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(check_honest, server, [ask(max_tokens=24)])
        request = ask(stream=True, max_tokens=400, ignore_eos=True)
        with server.post(CHAT, request, stream=True) as reply:
            lines = filter(None, reply.iter_lines())
            chunks = [json.loads(next(lines)[6:]) for _ in range(4)]
        neighbour.result()
    assert server.validate(request, chunks)["reason"] == "incomplete_stream"
    # The slot is free again, and keeps nothing of its last request.
    while server.metric("vllm:num_requests_running"):
        time.sleep(0.2)
    assert "artifact" not in server.chat(ask(inference_id=None))["choices"][0]
    check_honest(server, [ask()])


@pytest.mark.parametrize(
    "fields",
    [
        {"allowed_token_ids": [2], "min_tokens": 5},  # Every token is masked.
        {"repetition_penalty": 1e-45},  # Logits overflow, so logprobs are NaN.
    ],
)
def test_a_row_that_cannot_be_drawn_fails_alone(tiny_server, fields):
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(check_honest, tiny_server, [ask()])
        reply = tiny_server.post(CHAT, ask(**fields))
        neighbour.result()
    assert reply.status_code in (400, 500)
    assert "error" in reply.json()


@pytest.mark.parametrize("name", ["server", "parser_server"])
@pytest.mark.usefixtures("server", "parser_server")
def test_logprobs_keep_their_stock_meaning(request, name):
    """Raw on one server; after temperature and filters on the other."""
    server = request.getfixturevalue(name)
    fields = {"temperature": 0.5, "top_k": 3, "max_tokens": 1}
    fields |= {"logprobs": True, "top_logprobs": 5}

    def top(response):
        (first,) = response["choices"][0]["logprobs"]["content"]
        return sorted((t["logprob"] for t in first["top_logprobs"]), reverse=True)

    ours, stock = server.chat_all([ask(**fields), ask(**fields, inference_id=None)])
    assert top(ours) == pytest.approx(top(stock), abs=1e-3)
