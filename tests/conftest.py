# SPDX-License-Identifier: Apache-2.0
"""Real servers, shared because each takes half a minute to start."""

import json
import os
import random
from contextlib import ExitStack
from pathlib import Path

import pytest

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
# Each xdist worker has one core. OpenMP's threads spin while they wait, and so do an
# engine and its worker unless they share a process, as they do on a single GPU.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")

STORED_POLICY = Path(__file__).parent / "v1/validation/fixtures/policy/format-1.json"

# Tokens that SmolLM2 has no use for, given the names that parsers look for.
PARSER_TOKENS = {
    "<repo_name>": "<think>",
    "<reponame>": "</think>",
    "<file_sep>": "<tool_call>",
    "<filename>": "</tool_call>",
}
THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    '{% for c in m.tool_calls or () %}<tool_call>\n{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
    "{% if think %}<think>{% else %}<think></think>{% endif %}"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, one worker takes all tests of a shared engine."""
    for item in items:
        if {"server", "parser_server"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group("servers"))
        elif "_front_ends" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("front ends"))


@pytest.fixture
def seeded_prompts(monkeypatch):
    monkeypatch.setattr("vllm_verify.references.own_prompts._random", random.Random(0))
    monkeypatch.setattr("vllm_audit.probing.fault_requests._random", random.Random(0))


@pytest.fixture(scope="session")
def server():
    """Small steps, so that prefills are chunked. VLLM_TEST_SERVER names one that is
    already running with the same options."""
    from tests.support.servers import Server, serve

    if url := os.environ.get("VLLM_TEST_SERVER"):
        yield Server(url)
        return
    with serve("--max-model-len", "512", "--max-num-batched-tokens", "128") as started:
        yield started


@pytest.fixture(scope="session")
def parser_server(tmp_path_factory):
    """Unlike `server` in every way that one process can be: parsers, its own
    defaults and policy, processed logprobs, async scheduling and a cache small
    enough to force preemption. VLLM_TEST_PARSER_SERVER names a running one."""
    from tests.support.servers import Server, save_tokenizer, serve

    if url := os.environ.get("VLLM_TEST_PARSER_SERVER"):
        yield Server(url)
        return
    folder = tmp_path_factory.mktemp("thinking-model")
    save_tokenizer(folder, THINKING_TEMPLATE, PARSER_TOKENS)
    defaults = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    with serve(
        *("--tokenizer", str(folder), "--generation-config", str(folder)),
        *("--reasoning-parser", "deepseek_r1", "--tool-call-parser", "hermes"),
        *("--enable-auto-tool-choice", "--logprobs-mode", "processed_logprobs"),
        *("--async-scheduling", "--max-model-len", "256", "--block-size", "32"),
        *("--kv-cache-memory-bytes", "24M", "--enable-scale-out"),
        env={
            "VLLM_VALIDATION_POLICY": str(STORED_POLICY),
            "VLLM_VALIDATION_SELF_CHECK": "1",
        },
    ) as started:
        yield started


@pytest.fixture(scope="session")
def _front_ends(tmp_path_factory):
    from tests.support.front_ends import serve_front_ends
    from tests.support.servers import become_a_server

    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            become_a_server(patch)
            folder = tmp_path_factory.mktemp("tiny-model")
            started = stack.enter_context(serve_front_ends(folder))
        yield started


@pytest.fixture
def front_ends(_front_ends, monkeypatch):
    """They run in this process, so only their own tests get a server's variables."""
    from tests.support.servers import become_a_server

    become_a_server(monkeypatch)
    return _front_ends


@pytest.fixture(scope="module")
def tiny_server(_front_ends):
    """In place of `server`, wherever it does not matter what the model says."""
    from tests.support.servers import become_a_server

    with pytest.MonkeyPatch.context() as patch:
        become_a_server(patch)
        yield _front_ends()
