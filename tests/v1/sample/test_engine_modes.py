# SPDX-License-Identifier: Apache-2.0
"""Servers of other shapes: the GPU runner, parallelism, and the flag turned off."""

import subprocess
from pathlib import Path

import pytest
import torch

import vllm
from tests.support.answers import (
    HONEST,
    ask,
    check_honest,
    message_of,
    mixed_requests,
    outcome,
    tokens_of,
)
from tests.support.extremes import check_extremes, extreme_fields
from tests.support.logprob_modes import check_mixed_modes
from tests.support.servers import CHAT, GPT2, GPU_RUNNER, NO_FLAG, PLAIN_TEMPLATE, serve
from tests.support.tiny_llama import save_tiny_llama

ROOT = Path(__file__).parents[3]
HOST_READS = {"item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__"}
SHARED_NUMA_NODE = {
    "VLLM_CPU_SIM_MULTI_NUMA": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "auto",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "1",  # Only a worker's own process is bound.
}

SEEDED_STOCK = [
    ask(inference_id=None, logprobs=True, top_logprobs=2, **fields)
    for fields in (
        {},
        {"temperature": 0},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9},
        {"min_p": 0.05, "repetition_penalty": 1.2},
    )
]


def exercise(server, count, length):
    """Mixed draws, every processor, a grammar, and enforced tokens."""
    shaped = ask(
        "Hi",
        max_tokens=length,
        min_tokens=3,
        logit_bias={"260": 3},
        bad_words=["Hello"],
        repetition_penalty=1.3,
        frequency_penalty=0.4,
    )
    grammar = ask("Hi", max_tokens=4, structured_outputs={"regex": "[a-z ]{40}"})
    greedy = ask("Hi", max_tokens=length, temperature=0, stream=True)
    requests = [shaped, grammar, greedy, *mixed_requests("modes", count, length)]
    *responses, _ = server.chat_all([*requests, ask("Hi", inference_id=None)])
    check_honest(server, requests, responses)

    seeded = {**shaped, "inference_id": None, "top_p": 0.9, "return_token_ids": True}
    assert outcome(server.validate(seeded, server.chat(seeded), draw="vllm")) == HONEST

    tokens = tokens_of(responses[-1])[:3]
    enforced = {"tokens": [{"token": str(t), "top_tokens": ["5"]} for t in tokens]}
    fields = {"return_token_ids": True, "logprobs": True, "top_logprobs": 2}
    repeated = server.chat(ask("Hi", enforced_tokens=enforced, **fields))
    assert repeated["choices"][0]["token_ids"] == tokens


def test_the_gpu_runner(tmp_path):
    """With async scheduling, chunked prefill and preemption. Triton's interpreter
    runs it where there is no GPU."""
    with serve(
        *("--async-scheduling", "--max-model-len", "64", "--block-size", "32"),
        *("--max-num-seqs", "8", "--max-num-batched-tokens", "48"),
        *("--num-gpu-blocks-override", "7"),
        *("--worker-extension-cls", "tests.v1.sample.runner_probe.RunnerProbe"),
        model=save_tiny_llama(tmp_path),
        env={**GPU_RUNNER, "VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(ROOT)},
    ) as server:

        def probe(method):
            return server.post("/collective_rpc", {"method": method}).json()["results"][
                0
            ]

        # CPUModelRunner is the GPU runner, with another warm-up.
        assert probe("runner_name") in ("GPUModelRunner", "CPUModelRunner")
        assert int(probe("bytes_held_by_a_profile")) == 2 * 64 * 2101 * 4
        probe("record_torch_calls")
        check_honest(
            server,
            [
                ask("Hi", max_tokens=2, top_k=9, repetition_penalty=1.1),
                ask("Hi", max_tokens=2, top_p=0.9, structured_outputs={"regex": ".+"}),
            ],
        )
        assert int(probe("bytes_held")) == 0
        calls = set(probe("torch_calls"))
        assert {"data_ptr", "index_put_", "scatter_add_"} <= calls
        assert not calls & {*HOST_READS, "sort"}

        exercise(server, count=5, length=12)
        assert server.metric("vllm:num_preemptions_total") > 0
        check_mixed_modes(server)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs or none")
@pytest.mark.parametrize("runner", [{}, GPU_RUNNER], ids=["default", "gpu-runner"])
@pytest.mark.parametrize("kind", ["tensor", "pipeline", "data"])
def test_parallel_2(kind, runner, tmp_path):
    with serve(
        *(f"--{kind}-parallel-size", "2", "--chat-template", PLAIN_TEMPLATE),
        *("--max-model-len", "128", "--max-num-seqs", "8"),
        *("--kv-cache-memory-bytes", "256M"),
        # SmolLM2's nine heads cannot be split in two.
        model=save_tiny_llama(tmp_path) if runner else GPT2,
        env={**runner, **(SHARED_NUMA_NODE if kind == "data" else {})},
    ) as server:
        exercise(server, count=3 if runner else 12, length=6 if runner else 24)
        if kind == "data":
            for rank in "01":
                assert server.metric("vllm:generation_tokens_total", engine=rank) > 0


@pytest.mark.slow
def test_numbers_at_their_extremes_on_the_gpu_runner():
    with serve(  # The parser needs tokens that the tiny Llama lacks.
        *("--max-model-len", "64", "--max-num-seqs", "8"),
        *("--reasoning-parser", "olmo3", "--scheduling-policy", "priority"),
        env=GPU_RUNNER,
    ) as server:
        check_extremes(server, extreme_fields())


def assert_same_as_stock(stock, server):
    for request in SEEDED_STOCK:
        assert server.chat(request)["choices"] == stock.chat(request)["choices"]
    # Batching adds float noise to logprobs, so only the text can be equal here.
    crowded = server.chat_all([*SEEDED_STOCK, ask(), ask(top_k=5)])
    for request, response in zip(SEEDED_STOCK, crowded, strict=False):
        assert message_of(response) == message_of(stock.chat(request))


@pytest.mark.slow
def test_without_the_flag(server):
    with serve("--max-model-len", "512", env=NO_FLAG) as plain:
        assert_same_as_stock(plain, server)
        for fields in {}, {"stream": True}:
            reply = plain.post(CHAT, ask(**fields))
            assert reply.status_code == 400
            assert "VLLM_DETERMINISTIC_SAMPLING=1" in reply.json()["error"]["message"]

        other_mode = {**SEEDED_STOCK[0], "logprobs_mode": "processed_logprobs"}
        enforced = ask(inference_id=None, enforced_tokens={"tokens": [{"token": "1"}]})
        for request, param in (other_mode, "logprobs_mode"), (enforced, None):
            assert plain.post(CHAT, request).json()["error"]["param"] == param

        response = server.chat(ask())
        assert plain.validate(ask(), response, stages=["replay"])["verdict"] == "honest"
        assert outcome(plain.validate(ask(), response)) == (
            "inconclusive",
            "distance_unavailable",
            "validator",
        )


@pytest.mark.slow
def test_output_equals_that_of_vllm_without_our_seams(server, tmp_path):
    """The peer is upstream with only the first patch, which makes it build here."""
    package = Path(vllm.__file__).resolve().parent
    git = ["git", "-C", package.parent]
    first = subprocess.check_output([*git, "rev-list", "upstream..HEAD"], text=True)
    archive = subprocess.check_output([*git, "archive", first.split()[-1], "vllm"])
    subprocess.run(["tar", "-xC", tmp_path], input=archive, check=True)
    for built in (*package.rglob("*.so"), package / "_version.py"):
        target = tmp_path / "vllm" / built.relative_to(package)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        target.symlink_to(built)

    env = {**NO_FLAG, "PYTHONPATH": str(tmp_path)}
    with serve("--max-model-len", "512", env=env) as stock:
        assert "artifact" not in stock.chat(ask())["choices"][0]
        assert_same_as_stock(stock, server)
