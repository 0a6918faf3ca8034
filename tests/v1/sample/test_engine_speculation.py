# SPDX-License-Identifier: Apache-2.0
"""Speculation gives the answers of plain decoding, on the GPU runner."""

import json
from pathlib import Path

import pytest

from tests.support.answers import (
    FLOAT_NOISE,
    HONEST,
    artifact_of,
    ask,
    check_honest,
    message_of,
    outcome,
    tokens_of,
)
from tests.support.logprob_modes import check_mixed_modes
from tests.support.servers import GPU_RUNNER, serve
from tests.support.tiny_llama import save_tiny_llama
from tests.v1.sample.test_engine_modes import HOST_READS

PROPOSERS = [
    pytest.param("tiny draft model", marks=pytest.mark.xdist_group("speculation")),
    pytest.param("ngram", marks=[pytest.mark.slow, pytest.mark.xdist_group("servers")]),
]
NGRAM = {"method": "ngram", "prompt_lookup_max": 2, "prompt_lookup_min": 1}
# It repeats itself, so that even an n-gram is often right. With a draft model's
# lookahead it just fits one block, so that requests outgrow the cache midway.
LOOP = ask(
    messages=[
        {"role": "system", "content": "Hi"},
        {"role": "assistant", "content": " ".join(["green, blue, red,"] * 3)},
    ],
    continue_final_message=True,
    add_generation_prompt=False,
    max_tokens=11,
)
REQUESTS = [
    LOOP | {"temperature": 0},
    LOOP | {"temperature": 0.3, "stop": ["red", ", blue, b"]},
    LOOP | {"top_p": 0.9, "frequency_penalty": 0.3, "bad_words": ["blue, red"]},
    LOOP
    | {"top_k": 5, "structured_outputs": {"regex": "( [a-z]+,){9}"}, "stream": True},
]
SEEDED = LOOP | {"inference_id": None, "top_k": 9, "return_token_ids": True}


@pytest.fixture(scope="module", params=PROPOSERS)
def servers(request, tmp_path_factory):
    """One that speculates, and one of the same model that does not."""
    if request.param == "ngram":
        with serve_speculating(NGRAM) as speculating:
            yield speculating, request.getfixturevalue("server")
        return
    model, draft = (
        save_tiny_llama(tmp_path_factory.mktemp("llama"), ", blue, red,", noise)
        for noise in (0, 0.3)
    )
    template = "--chat-template", "{{ messages[-1].content }}"
    proposer = {"method": "draft_model", "model": draft}
    with (
        serve_speculating(proposer, *template, model=model) as speculating,
        serve(*template, model=model) as plain,
    ):
        yield speculating, plain


def serve_speculating(proposer, *args, **options):
    config = proposer | {"num_speculative_tokens": 3}
    return serve(
        *("--speculative-config", json.dumps(config), "--async-scheduling"),
        *("--max-model-len", "64", "--block-size", "32", "--max-num-seqs", "8"),
        *("--num-gpu-blocks-override", "9", "--no-enable-prefix-caching"),
        *("--worker-extension-cls", "tests.v1.sample.runner_probe.RunnerProbe"),
        *args,
        env={
            **GPU_RUNNER,
            "VLLM_SERVER_DEV_MODE": "1",
            "PYTHONPATH": str(Path(__file__).parents[3]),
        },
        **options,
    )


def probe(server, method):
    return server.post("/collective_rpc", {"method": method}).json()["results"][0]


def test_the_answers_are_plain_decodings(servers):
    speculating, server = servers
    probe(speculating, "record_torch_calls")
    unseeded = SEEDED | {"seed": None}
    *responses, seeded, free = speculating.chat_all([*REQUESTS, SEEDED, unseeded])
    for ours, plain in zip(responses, server.chat_all(REQUESTS), strict=True):
        assert tokens_of(ours) == tokens_of(plain)
        pairs = zip(*(artifact_of(r)["positions"] for r in (ours, plain)), strict=True)
        for first, second in pairs:
            values = (float(p["logprobs"].get(p["token"], 0)) for p in (first, second))
            assert next(values) == pytest.approx(next(values), abs=FLOAT_NOISE)
    check_honest(server, REQUESTS, responses)
    assert responses[1]["choices"][0]["stop_reason"]
    assert message_of(seeded) == message_of(server.chat(SEEDED))
    assert outcome(server.validate(SEEDED, seeded, draw="vllm")) == HONEST
    assert outcome(server.validate(unseeded, free, draw="any")) == HONEST

    kept = speculating.metric("vllm:spec_decode_num_accepted_tokens_total")
    assert 10 < kept < speculating.metric("vllm:spec_decode_num_draft_tokens_total")
    assert speculating.metric("vllm:num_preemptions_total") > 0
    calls = set(probe(speculating, "torch_calls"))
    assert "cumprod" in calls and not calls & HOST_READS


def test_it_validates_too(servers):
    speculating, server = servers
    check_honest(speculating, REQUESTS[2:], server.chat_all(REQUESTS[2:]))
    # This field makes a validator force the tokens one by one.
    forced = REQUESTS[0] | {"vllm_xargs": {"prefix_lm_len": 0}, "max_tokens": 6}
    check_honest(speculating, [forced], [server.chat(forced)])


def test_logprob_modes(servers):
    check_mixed_modes(servers[0])
