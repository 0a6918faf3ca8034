# SPDX-License-Identifier: Apache-2.0
"""Two servers that share one request, and none at all."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.answers import HONEST, ask, check_honest, outcome, tokens_of
from tests.support.servers import DEFAULT_ARGS, LOCAL_ENV, SMALL_MODEL, serve

pytestmark = pytest.mark.slow


def test_disaggregated_prefill(server, tmp_path):
    def options(role):
        config = {
            "kv_connector": "ExampleConnector",
            "kv_role": role,
            "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)},
        }
        return "--kv-transfer-config", json.dumps(config), "--block-size", "32"

    requests = [ask("fox " * 40 + name, stream=name == "b", top_k=20) for name in "ab"]
    with (
        serve(*options("kv_producer")) as prefill,
        serve(*options("kv_consumer")) as decode,
    ):
        # As upstream's proxies do it: the prefill's one token is thrown away.
        first = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        prefill.chat_all([request | first for request in requests])
        second = {"kv_transfer_params": {"do_remote_prefill": True}}
        responses = decode.chat_all([request | second for request in requests])
        assert decode.metric("vllm:external_prefix_cache_hits_total") >= 64
    check_honest(server, requests, responses)
    assert list(map(tokens_of, responses)) == list(
        map(tokens_of, server.chat_all(requests))
    )


def test_run_batch(server, tmp_path):
    completion = {"prompt": "Hi", "inference_id": "a", "n": 2}
    bodies = {"/v1/chat/completions": ask(), "/v1/completions": completion}
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = (
        {"custom_id": url, "method": "POST", "url": url, "body": body}
        for url, body in bodies.items()
    )
    source.write_text("".join(json.dumps(line) + "\n" for line in lines))
    command = sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "run-batch"
    files = "-i", source, "-o", target, "--model", SMALL_MODEL
    subprocess.run(
        [*command, *files, *DEFAULT_ARGS[2:]], env=os.environ | LOCAL_ENV, check=True
    )
    outputs = list(map(json.loads, target.read_text().splitlines()))
    assert len(outputs) == 2
    for line in outputs:
        result = server.validate(bodies[line["custom_id"]], line["response"]["body"])
        assert outcome(result) == HONEST, result["detail"]
