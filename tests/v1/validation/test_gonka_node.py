# SPDX-License-Identifier: Apache-2.0
"""An unchanged Gonka node. Where it cheats, it sells SmolLM2-135M as 360M."""

import pytest

from tests.conftest import PARSER_TOKENS, THINKING_TEMPLATE
from tests.support import gonka_node as node
from tests.support.answers import (
    FORCED_TOOL_USE,
    HONEST,
    SCHEMA,
    THINK,
    fraud,
    outcome,
    profile_of,
)
from tests.support.servers import (
    GPU_RUNNER,
    LARGER_MODEL,
    SMALL_MODEL,
    save_tokenizer,
    serve,
)
from tests.v1.validation.cli_runner import check, save

CONTEXT = 96
MODES = "raw_logprobs", "processed_logprobs"
REQUEST = {
    "messages": [{"role": "user", "content": "Write a story about a fox."}],
    "seed": 1234567,
    "max_tokens": 6,
    "temperature": 0.8,
    "top_k": 40,
    "repetition_penalty": 1.0,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
KINDS = {
    "few survivors": {"top_k": 2},
    "reasoning": {**THINK, "thinking_token_budget": 2, "stream": True},
    "tools": {**FORCED_TOOL_USE, "max_tokens": 40, "stream": True},
    "schema": {"response_format": FORMAT},
}


def serve_node(model, runner, folder):
    save_tokenizer(folder, THINKING_TEMPLATE, PARSER_TOKENS)
    return serve(
        *("--tokenizer", str(folder), "--max-model-len", str(CONTEXT)),
        *("--reasoning-parser", "deepseek_r1", "--tool-call-parser", "hermes"),
        *("--enable-auto-tool-choice", "--max-num-seqs", "8"),
        model=model,
        env={**runner, "VLLM_GONKA_WIRE": "1"},
    )


@pytest.fixture(
    scope="module",
    params=[{}, pytest.param(GPU_RUNNER, marks=pytest.mark.slow)],
    ids=["default", "gpu-runner"],
)
def engine(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    with serve_node(SMALL_MODEL, request.param, folder) as server:
        yield server


@pytest.fixture(scope="module", params=[{}, GPU_RUNNER], ids=["default", "gpu-runner"])
def larger(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    with serve_node(LARGER_MODEL, request.param, folder) as server:
        yield server


def check_honest(engine, request):
    stored = node.execute(engine, request)
    assert node.similarity(engine, request, node.positions_of(stored)) > 0.99
    result = engine.validate(request, stored, draw="vllm", profile=profile_of(engine))
    assert outcome(result) == HONEST, result["detail"]
    assert result["token_source"] == "logprobs" and result["text_checked"]
    return stored


@pytest.mark.xdist_group("node")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_honest_answers(engine, kind, mode):
    check_honest(engine, node.as_sent(REQUEST | KINDS[kind], mode))


@pytest.mark.xdist_group("node")
@pytest.mark.parametrize("mode", MODES)
def test_a_full_context(engine, mode):
    request = REQUEST | {"messages": [{"role": "user", "content": " fox" * 80}]}
    prompt = engine.chat(request | {"max_tokens": 1})["usage"]["prompt_tokens"]
    request |= {"max_tokens": CONTEXT - prompt, "ignore_eos": True}
    stored = check_honest(engine, node.as_sent(request, mode))
    assert stored["usage"]["total_tokens"] == CONTEXT


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_cheats(larger, parser_server, mode, tmp_path):
    request = node.as_sent(REQUEST | {"max_tokens": 64, "ignore_eos": True}, mode)
    cheap = node.execute(parser_server, request | {"return_tokens_as_token_ids": True})
    positions = node.positions_of(cheap)
    for position in positions:
        for entry in position, *position["top_logprobs"]:
            entry["token"] = entry["token"].removeprefix("token_id:")
    # These two models are so close that their five likeliest tokens score about 0.9.
    expected = node.similarity(larger, request, positions)
    assert expected < {"processed_logprobs": 0.9, "raw_logprobs": 0.93}[mode]
    alone = [p | {"top_logprobs": p["top_logprobs"][:1]} for p in positions]
    assert node.similarity(larger, request, alone) < 0.9

    # The prefill forgery: the cheap model's tokens, with the real model's logprobs.
    forged = node.execute(larger, node.enforcing(request, positions))
    score = node.similarity(larger, request, node.positions_of(forged))
    assert score > 0.99
    body = {"request": request, "response": forged, "profile": profile_of(larger)}
    body["policy"] = "default"  # These models are as close as production's noise.
    assert outcome(larger.validate(**body, draw="vllm")) == fraud("distance_exceeded")

    options = "--draw", "vllm", "--url", larger.url, "--api-key", larger.key
    records = body, {"request": request, "response": cheap}
    run = check(save(tmp_path, *records), *options, "--similarity")
    shown = [(o["gonka_similarity"], o["gonka_disagrees"]) for o in run.objects[:2]]
    assert shown == [
        (pytest.approx(score, abs=1e-3), True),
        (pytest.approx(expected, abs=1e-3), False),
    ]


@pytest.mark.slow
def test_a_validator_of_another_model_convicts_nobody(larger, parser_server):
    """The request names no model, so the executor has served its own."""
    request = REQUEST | {"inference_id": "job-1", "max_tokens": 40}
    result = larger.validate(request, parser_server.chat(request))
    assert outcome(result) == ("inconclusive", "model_differs", "unknown")
    assert result["distance"]["log10_evidence"] > 0
