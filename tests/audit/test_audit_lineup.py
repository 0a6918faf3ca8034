# SPDX-License-Identifier: Apache-2.0
"""Suspects, through each command, with real servers."""

import asyncio
import json
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import AsyncMock

import pytest
from aiohttp import web

from tests.audit.asking import post
from tests.audit.test_audit_references import SAMPLING, record
from tests.support.answers import ask
from tests.support.auditor import COMMAND, EVERY_ANSWER, Auditor
from tests.support.cheats.models import Model, tokenizer
from tests.support.hosted import KEY, hosting
from tests.support.servers import API_KEY, NO_FLAG, SMALL_MODEL, Server, serve
from tests.support.toy_models import ToyReference
from tests.support.traffic import questions
from tests.v1.validation.cli_runner import save
from tests.verify.test_lineup import CHEAT, HONEST, judge_of, recorded, results_of
from vllm_audit.checking.lineups import ClientWithLineup
from vllm_audit.checking.local_validator import LocalValidator
from vllm_audit.commands import main
from vllm_audit.config.settings import Endpoint
from vllm_verify.client import Client
from vllm_verify.evidence.lines import hold_to_lines
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import PRODUCTION

_START_OF_A_CHAT = 1


def as_another_model(request, reply):
    """Each logprob of a chat gets an error, and always the same one."""
    prompts = request.get("prompt") if "prompt_logprobs" in request else []
    prompts = [prompts] if prompts and isinstance(prompts[0], int) else prompts
    for prompt, choice in zip(prompts, reply.get("choices", ()), strict=False):
        rows = choice["prompt_logprobs"][1:] if prompt[0] == _START_OF_A_CHAT else ()
        for place, row in enumerate(rows):
            for token, entry in row.items():
                entry["logprob"] -= random.Random(f"{place} {token}").uniform(0, 3)


@pytest.fixture
def suspect(front_ends, monkeypatch):
    monkeypatch.setenv("OWN_KEY", KEY)
    for name in "VLLM_API_KEY", "VLLM_AUDIT_REFERENCE_KEY":
        monkeypatch.setenv(name, API_KEY)
    with hosting(front_ends(), "whole") as started:
        started.after = as_another_model
        yield started


def options_of(suspect):
    return "--suspect", f"copy={suspect.url}", "--suspect-key-env", "OWN_KEY"


@pytest.mark.parametrize("judge", ["--reference", "--validator"])
def test_ok_waits_until_the_suspect_is_ruled_out(suspect, tmp_path, judge):
    url = f"{suspect.server.url}/v1"
    own = "--provider", f"acme={url}", judge, url, *EVERY_ANSWER
    fields = {"options": {"headers": suspect.server.headers}, **SAMPLING}
    with Auditor(tmp_path, "serve", *own, *options_of(suspect)) as auditor:
        suspect.before = lambda r: "[1," in str(r.get("prompt")) and web.Response()
        post(auditor, "First", max_tokens=32, seed=1, **fields)
        found = auditor.checked("acme", 1)
        assert (found["honest"], found["state"]) == (1, "unchecked")
        assert "could not be compared with the model copy" in found["why"]

        suspect.before = lambda request: None
        for seed in range(2, 6):
            post(auditor, f"Number {seed}", max_tokens=96, seed=seed, **fields)
        found = auditor.checked("acme", 5)
    assert (found["state"], found["resembles"]) == ("ok", None)
    (entry,) = found["lineup"]
    assert (entry["name"], entry["control"], entry["ruled_out"]) == (
        "copy",
        "sound",
        True,
    )
    assert found["error_nats"]["high"] < 0.2


def test_wider_lines_do_not_clear_an_answer_that_names_a_suspect(monkeypatch):
    cheat = replace(CHEAT, logprobs="own")
    (past,) = results_of(cheat, 1, Judge(ToyReference(), PRODUCTION))
    (named,) = results_of(cheat, 1)
    hold_to_lines(past, trusted_nats=0.0)
    assert past.is_past_line
    monkeypatch.setattr(Client, "validate", AsyncMock(return_value=past))
    monkeypatch.setattr(LocalValidator, "validate", AsyncMock(return_value=named))
    endpoint, suspects = Endpoint(url="http://127.0.0.1:1"), judge_of().suspects
    client = ClientWithLineup(None, endpoint, suspects, None)
    result = asyncio.run(client.validate({"request": {}}))
    hold_to_lines(result, trusted_nats=2.0)
    assert "nearer to the suspect `int4`" in result.detail


def test_the_light_validator_gives_a_lineup(suspect, tmp_path):
    own = "validator", "--reference", f"{suspect.server.url}/v1", *options_of(suspect)
    request = ask("Hi", inference_id=None, max_tokens=32, n=2, **SAMPLING)
    with Auditor(tmp_path, *own) as started:
        response = suspect.server.chat(request)
        result = Server(started.url).validate(request, response, draw="vllm")
    assert [c["lineup"][0]["name"] for c in result["choices"]] == ["copy", "copy"]


def test_the_fork_takes_a_suspects_recorded_replay(tiny_server):
    body = record(tiny_server, logprobs=True, top_logprobs=5)
    request = body["request"] | {"return_tokens_as_token_ids": True}
    response = tiny_server.chat(request)
    result = tiny_server.validate(
        request, response, draw="vllm", suspects={"itself": response}
    )
    assert result["verdict"] == "honest"
    assert abs(result["lineup"][0]["log10_evidence"]) < 0.5


def test_a_wrong_suspect_is_refused_with_the_reason(suspect, tmp_path, capsys):
    def split_otherwise(request, reply):
        if "harbour" in str(request.get("prompt")) and "Zoë" in request["prompt"]:
            reply["tokens"].pop()

    suspect.after = split_otherwise
    check = "check", str(save(tmp_path, record(suspect.server)))
    own = *check, "--reference", f"{suspect.server.url}/v1"
    for args, cause in (
        ((*own, *options_of(suspect)), "copy is refused. It has another tokenizer"),
        ((*own, *options_of(suspect)[:2]), "401"),  # It never gets the reference's key.
        ((*own, "--suspect", "copy"), "must be NAME=URL"),
        ((*own, "--suspect", "a=b"), "must start with http"),
        ((*check, "--url", "http://127.0.0.1:1", *options_of(suspect)), "its own susp"),
    ):
        assert main(list(args)) == 2
        assert cause in capsys.readouterr().err


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    own = (("own", HONEST, range(100, 116)), ("acme", CHEAT, range(24)))
    records = (
        recorded(engine, number, executor=name)
        for name, engine, numbers in own
        for number in numbers
    )
    return str(save(tmp_path_factory.mktemp("stored"), *records))


def test_check_convicts_only_with_a_trusted_executor(stored, capsys):
    assert main(["check", stored, "--processes", "1", "--quiet"]) == 3
    assert re.search(r"acme .* suspect, it resembles int4", capsys.readouterr().out)
    assert (
        main(["check", stored, "--processes", "1", "--json", "--trusted", "own"]) == 1
    )
    first, second = json.loads(capsys.readouterr().out.splitlines()[-1])["executors"]
    assert (first["executor"], first["state"], first["resembles"]) == (
        "acme",
        "fraud",
        "int4",
    )
    assert (second["resembles"], second["lineup"][0]["ruled_out"]) == (None, True)


def test_import_takes_recorded_suspects_and_a_trusted_provider(stored, tmp_path):
    (tmp_path / "a.toml").write_text(
        'concurrency = 1\n[providers.own]\nurl = "http://127.0.0.1:1"\ntrusted = true'
    )
    with Auditor(tmp_path, "validator") as light:
        own = "import", stored, "--config", "a.toml", "--validator", light.url
        done = subprocess.run(
            [*COMMAND, *own], cwd=tmp_path, capture_output=True, text=True
        )
    assert "acme: fraud. Its answers are nearer to int4" in done.stdout, done
    assert re.search("own: (ok|unchecked)", done.stdout)


@pytest.mark.slow
def test_the_gateway_names_int4_under_production(tmp_path):
    Model(SMALL_MODEL, bits=4).save(folder := tmp_path / "int4")
    tokenizer().save_pretrained(folder)
    options = "--served-model-name", "m"
    with ExitStack() as stack:
        real, int4 = (
            stack.enter_context(serve(*options, model=model, env=NO_FLAG))
            for model in (SMALL_MODEL, str(folder))
        )
        auditor = Auditor(
            *(tmp_path, "serve", *EVERY_ANSWER, "--no-logprobs"),
            *("--provider", f"acme={int4.url}/v1", "--provider", f"fair={real.url}/v1"),
            *("--reference", f"{real.url}/v1", "--policy", "production"),
            *("--suspect", f"int4={int4.url}/v1", "--suspect-key-env", "OWN_KEY"),
            env=dict.fromkeys(("OWN_KEY", "VLLM_AUDIT_REFERENCE_KEY"), API_KEY),
        )
        stack.enter_context(auditor)
        pool = stack.enter_context(ThreadPoolExecutor(4))
        fields = {"options": {"headers": real.headers}, "temperature": 0.8}
        for name, state in ("fair", "ok"), ("acme", "fraud"):
            prompts = questions(name, 32)
            for count in range(4, 33, 4):
                for text in prompts[count - 4 : count]:
                    pool.submit(post, auditor, text, name, max_tokens=48, **fields)
                if (found := auditor.checked(name, count))["state"] == state:
                    break
            print(json.dumps(found))
            assert found["state"] == state
            assert found["resembles"] == ("int4" if name == "acme" else None)
