# SPDX-License-Identifier: Apache-2.0
"""LiteLLM's log, from a sample that its proxy wrote before vLLM. Only the paths in one
traceback were shortened."""

import gzip
import json
from pathlib import Path

import pytest
import requests

from tests.support.auditor import Auditor, eventually
from tests.support.toy_models import ToyEngine, toy_request
from tests.support.watching import Watched
from vllm_audit.commands import main
from vllm_audit.config.settings import Config
from vllm_audit.logs.litellm import read_line

SAMPLE = Path(__file__).parent / "fixtures/litellm-1.108.22.jsonl.gz"
LINES = list(map(json.loads, gzip.decompress(SAMPLE.read_bytes()).splitlines()))
WHOLE, STREAM, ESTIMATED, CACHED, JOINED, FAILED = LINES
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_import_takes_the_request_and_the_response_alone(
    stand_in, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    command = ["import", str(SAMPLE), "--validator", stand_in.url]
    assert main(command) == 3
    said = capsys.readouterr().out
    assert "3 queued, 0 known already, 0 unreadable" in said and "nobody" in said
    assert said.count("Left out") == 3 and said.count(": unchecked") == 2
    assert {body["request"]["model"] for body in stand_in.validated} == {MODEL}
    assert "user_api_key" not in json.dumps(stand_in.validated)
    main(command)
    assert "0 queued, 3 known already" in capsys.readouterr().out


def test_the_counts_of_a_stream_are_not_the_providers():
    assert (WHOLE["prompt_tokens"], ESTIMATED["prompt_tokens"]) == (35, 12)
    assert read_line(WHOLE, Config()).response["usage"]["prompt_tokens"] == 35
    assert "usage" not in read_line(ESTIMATED, Config()).response


@pytest.mark.parametrize(
    "change, cause",
    [
        (
            {"messages": [{"role": "user", "content": "redacted-by-litellm"}]},
            "not_in_log",
        ),
        ({"messages": "[{'role'...truncated by litellm"}, "not_in_log"),
        ({"response": None}, "not_in_log"),
        ({"call_type": "atext_completion"}, "other_route"),
        ({"call_type": "aembedding"}, "not_generated"),
    ],
)
def test_a_line_with_no_answer_to_check_is_skipped(change, cause):
    assert read_line(WHOLE | change, Config()).cause == cause


def test_a_provider_is_known_by_its_address():
    line = WHOLE | {"api_base": "https://me:key@acme.example/v1/chat/completions?key=1"}
    assert read_line(line, Config()).provider == "acme.example"
    acme = {"url": "https://acme.example/v1", "models": {MODEL: "shared"}}
    line["api_base"] = "https://acme.example/v1/chat/completions"
    answer = read_line(line, Config(providers={"acme": acme}))
    assert (answer.provider, answer.model) == ("acme", "shared")


@pytest.mark.parametrize(
    "change",
    [{}, {"sent_request": None}, {"guardrail_information": True}, {"stream": True}],
)
def test_only_a_line_that_is_known_whole_convicts(change):
    """A penalty that the log omits would move the tokens as this error does."""
    watched = Watched()
    for number in range(6):
        request = toy_request(number, temperature=0)
        line = WHOLE | {"messages": request["messages"], "model_parameters": request}
        line |= {"response": ToyEngine(4).answer(request)}
        answer = read_line(line | {"sent_request": request} | change, Config())
        watched.add(answer.request, answer.response)
    assert watched.standing.state == ("suspect" if change else "fraud")


def test_a_batch_is_taken_live_whatever_else_is_in_it(stand_in, tmp_path):
    options = "serve", "--validator", stand_in.url
    with Auditor(tmp_path, *options, env={"VLLM_AUDIT_KEY": "key"}) as auditor:
        url = f"{auditor.url}/logs/litellm"
        routed = WHOLE | {"api_base": "https://openrouter.ai/api/v1"}
        routed["response"] = WHOLE["response"] | {"provider": "Io Net"}
        routed["sent_request"] = {"messages": WHOLE["messages"], "api_key": "secret"}
        batch = [{"call_type": 1}, *LINES, routed]
        assert requests.post(url, json=batch).status_code == 401
        reply = requests.post(url, json=batch, headers=auditor.headers).json()
        assert reply["read"] == 7 and "`call_type`" in reply["unreadable"][0]
        assert requests.post(url, b"\xff{", headers=auditor.headers).status_code == 400
        auditor.checked("openrouter.ai/Io Net", 1)
        auditor.checked(name := read_line(WHOLE, Config()).provider, 2)
        skipped = {"not_in_log": 1, "provider_error": 1}
        eventually(lambda: auditor.provider(name)["skipped"] == skipped)
    assert "secret" not in json.dumps(stand_in.validated)
