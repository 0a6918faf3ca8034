# SPDX-License-Identifier: Apache-2.0
"""Each command of the auditor, with a real server as its reference."""

import json
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import requests
from aiohttp import web

from tests.audit.asking import post
from tests.support.answers import ask
from tests.support.auditor import COMMAND, EVERY_ANSWER, Auditor, eventually
from tests.support.front_ends import MODEL_NAME
from tests.support.hosted import KEY, hosting
from tests.support.servers import (
    API_KEY,
    LARGER_MODEL,
    NO_FLAG,
    SMALL_MODEL,
    VALIDATE,
    Server,
    serve,
)
from tests.support.toy_models import position_of
from tests.v1.validation.cli_runner import check, save, validate
from tools.fork.project import ROOT
from vllm_audit.commands import main
from vllm_verify.wire.document import MAX_BODY_BYTES

ENV = {"VLLM_AUDIT_REFERENCE_KEY": KEY}
SAMPLING = {"temperature": 1, "top_p": 1, "model": MODEL_NAME}


@pytest.fixture
def hosted(front_ends, monkeypatch):
    monkeypatch.setenv(*next(iter(ENV.items())))
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with hosting(front_ends(), "whole") as started:
        yield started


def record(server, content="Name a fox.", **fields):
    fields = SAMPLING | {"return_token_ids": True, "max_tokens": 24} | fields
    request = ask(content, inference_id=None, **fields)
    return {"request": request, "response": server.chat(request), "draw": "vllm"}


def of_unlikely_tokens(server):
    own = record(server, allowed_token_ids=list(range(1000, 2000)), max_tokens=150)
    del own["request"]["allowed_token_ids"]
    return own


def enough_to_calibrate(server):
    fields = {"logprobs": True, "top_logprobs": 5, "max_tokens": 40}
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda n: record(server, seed=n, **fields), range(16)))


def test_the_light_validator(hosted, tmp_path):
    server, options = hosted.server, ("validator", "--reference", hosted.url)
    with Auditor(tmp_path, *options, env={"VLLM_AUDIT_KEY": "own"}) as started:
        light, body = Server(started.url, key="own"), record(server)
        for request in (
            body["request"] | {"n": 2, "stream": True},
            {"prompt": "Once", "max_tokens": 9, "logprobs": 5, "temperature": 0},
            {"input": "Hi", "max_output_tokens": 2, "temperature": 0},
        ):
            response = server.chat(request)
            ours, theirs = (
                each.validate(request, response, draw="vllm")
                for each in (light, server)
            )
            for field in "verdict", "reason", "digest", "token_source":
                assert ours[field] == theirs[field], ours
        assert light.model == MODEL_NAME
        assert requests.get(f"{started.url}/health").status_code == 200
        assert Server(started.url).post(VALIDATE, body).status_code == 401

        for wrong, status in (
            (body | {"model": "other"}, 404),
            (body | {"stages": []}, 400),
            (json.loads("[" * 200 + "]" * 200), 413),
        ):
            ours, theirs = (each.post(VALIDATE, wrong) for each in (light, server))
            assert ours.status_code == theirs.status_code == status
            assert status == 404 or ours.json() == theirs.json()
        reply = light.post(VALIDATE, {"request": ask(), "response": {}})
        assert reply.status_code == 400 and "runs the fork" in reply.text
        upload = light.start_upload(VALIDATE, MAX_BODY_BYTES + 1)
        assert upload.getresponse().status == 413

        address = "--url", light.url, "--api-key", "own"
        checked = check(save(tmp_path, body, of_unlikely_tokens(server)), *address)
        assert checked.verdicts == [(1, "honest"), (2, "fraud")]
        many = enough_to_calibrate(server)
        output = "--output", tmp_path / "own.json"
        fitted = validate("calibrate", save(tmp_path, *many), *output, *address)
        assert fitted.status == 0, fitted

        # The same model under another template would make every prompt look wrong.
        hosted.before = lambda request: request.update(
            add_generation_prompt=not request.get("add_generation_prompt", True)
        )
        result = light.validate(**body)
        assert (result["reason"], result["fault"]) == ("reference_failed", "validator")


def test_a_record_cannot_bring_its_own_reference(hosted, tmp_path, capsys):
    swapped = of_unlikely_tokens(hosted.server)
    tokens = swapped["response"]["choices"][0]["token_ids"]
    sure = [position_of(token, np.array([token]), np.zeros(1)) for token in tokens]
    replay = {"choices": [{"logprobs": {"content": sure}}]}
    path = str(save(tmp_path, swapped | {"reference": replay}))
    assert main(["check", path]) == 3 and "1 honest" in capsys.readouterr().out
    reference = "--reference", hosted.url
    assert main(["check", path, *reference]) == 1
    db = "--db", f"sqlite:///{tmp_path}/audit.db"
    assert main(["import", path, *reference, *db]) == 1


def test_a_full_light_validator_says_so(hosted, tmp_path):
    body, hosted.delay = record(hosted.server), 600
    options = "validator", "--reference", hosted.url, "--concurrency", "1"
    with Auditor(tmp_path, *options) as started, ExitStack() as uploads:
        light, data = Server(started.url), json.dumps(body).encode()
        for _ in range(9):
            uploads.callback((upload := light.start_upload(VALIDATE, len(data))).close)
            upload.send(data)
        eventually(lambda: light.post(VALIDATE, {}).status_code == 503)
        assert light.post(VALIDATE, body).headers["Retry-After"] == "1"


def test_answers_wait_for_the_reference_and_its_tokens_are_counted(hosted, tmp_path):
    (tmp_path / "a.toml").write_text(
        f'[[references]]\nurl = "{hosted.url}"\nmodel = "other"\n'
        f'[[references]]\nurl = "{hosted.url}"\nmodel = "{MODEL_NAME}"\n'
        'api_key_env = "VLLM_AUDIT_REFERENCE_KEY"\ndaily_budget = 9000'
    )
    hosted.before = lambda request: "max_tokens" in request and web.Response(text="?")
    provider = "--provider", f"acme={hosted.server.url}/v1", *EVERY_ANSWER
    with Auditor(tmp_path, "serve", *provider, "--config", "a.toml") as auditor:
        options = {"headers": hosted.server.headers}
        assert post(auditor, options=options, max_tokens=9, **SAMPLING).ok
        eventually(lambda: sum("max_tokens" in r for r in hosted.requests) > 5)
        waiting = auditor.provider("acme")
        assert (waiting["pending"], waiting["inconclusive"]) == (1, 0)

        hosted.before = lambda request: None
        assert auditor.checked("acme", 1)["honest"] == 1
        unused, used = auditor.get("/api/providers").json()["references"]
        assert (unused["tokens"], used["daily_budget"]) == (0, 9000)
        assert used["tokens"] >= hosted.billed > 0
        line = f'reference_tokens_total{{reference="{used["name"]}"}} {used["tokens"]}'
        assert line in auditor.get("/metrics").text


def test_check_and_calibrate_judge_in_their_own_process(hosted, tmp_path, capsys):
    server, reference = hosted.server, ("--reference", hosted.url)
    path = str(save(tmp_path, record(server), of_unlikely_tokens(server)))
    assert main(["check", path, *reference, "--json"]) == 1
    *lines, _ = map(json.loads, capsys.readouterr().out.splitlines())
    assert [line["verdict"] for line in lines] == ["honest", "fraud"]

    unnamed = (record(server, seed=seed) | {"draw": None} for seed in (7, None))
    main(["check", str(save(tmp_path, *unnamed, name="b")), *reference, "--json"])
    *lines, _ = map(json.loads, capsys.readouterr().out.splitlines())
    shown = [(line["draw"], line["verdict"]) for line in lines]
    assert shown == [("vllm", "honest"), ("any", "honest")]

    for options, status, words in (
        ((), 2, "There is no reference"),
        ((*reference, "--reference-budget", "5"), 2, "daily budget of 5"),
        ((*reference, "--policy", "none"), 2, "Cannot use the policy"),
        (("--tokenizer", "x"), 2, "--tokenizer needs --reference"),
        (("--url", server.url, "--api-key", server.key), 1, "distance_exceeded"),
    ):
        assert main(["check", path, *options]) == status
        assert words in "".join(capsys.readouterr())

    many = enough_to_calibrate(server)
    output = "--output", str(tmp_path / "own.json")
    assert main(["calibrate", str(save(tmp_path, *many)), *reference, *output]) == 0


def test_import_and_probe(hosted, tmp_path):
    def run(*args):
        command = *COMMAND, *args, "--reference", hosted.url
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    done = run("import", save(tmp_path, of_unlikely_tokens(hosted.server)))
    assert "1 fraud" in done.stdout, done

    provider = f'url = "{hosted.url}"\napi_key_env = "VLLM_AUDIT_REFERENCE_KEY"'
    (tmp_path / "a.toml").write_text(f"[providers.acme]\n{provider}")
    probe = "probe", "--config", "a.toml", "--model", MODEL_NAME, "--budget", "20"
    done = run(*probe, "--json")
    assert json.loads(done.stdout)["providers"][0]["honest"] == 1, done
    assert not any("inference_id" in request for request in hosted.requests)

    hosted.requests.clear()
    done = run(*probe, "--reference-model", "other")
    assert done.returncode == 2 and "/tokenize" in done.stderr
    assert not any(request.get("stream") for request in hosted.requests)


@pytest.mark.slow
def test_the_auditor_alone_tells_the_real_model_from_a_smaller_one(tmp_path):
    venv.create(home := tmp_path / "venv", symlinks=True)
    pip = sys.executable, "-m", "pip", "--python", home / "bin/python"
    subprocess.run([*pip, "install", "-q", f"{ROOT}/vllm_audit[tokenizer]"], check=True)
    assert not [p for name in ("torch", "vllm") for p in home.glob(f"lib/*/*/{name}")]

    with ExitStack() as stack:
        real, small = (
            stack.enter_context(
                serve("--served-model-name", LARGER_MODEL, model=model, env=NO_FLAG)
            )
            for model in (LARGER_MODEL, SMALL_MODEL)
        )
        hosted = stack.enter_context(hosting(real, "text"))
        named = "--model", LARGER_MODEL, "--tokenizer", LARGER_MODEL

        def gateway(name, key, *reference):
            return Auditor(
                *(tmp_path, "serve", "--db", f"sqlite:///{name}.db"),
                *("--provider", f"real={real.url}/v1"),
                *("--provider", f"small={small.url}/v1"),
                *("--sample-rate", "1", "--policy", "default"),
                *("--reference", *reference),
                env={"VLLM_AUDIT_REFERENCE_KEY": key},
                command=[home / "bin/vllm-audit"],
            )

        for options in (
            ("direct", API_KEY, f"{real.url}/v1"),
            ("hosted", KEY, hosted.url, *named),
        ):
            with gateway(*options) as auditor:
                states = [_state_of(auditor, name, real) for name in ("real", "small")]
                assert states == ["ok", "fraud"]

        # The reference becomes the smaller model, under the same name.
        with gateway("changed", KEY, hosted.url, *named) as auditor:
            _ask_about(auditor, "real", real, "salt")
            auditor.checked("real", 1)
            hosted.server, before = small, len(hosted.requests)
            _ask_about(auditor, "real", real, "radio")
            eventually(lambda: len(hosted.requests) >= before + 4)
            found = auditor.provider("real")
            assert (found["honest"], found["pending"]) == (1, 1)


def _ask_about(auditor, name, server, topic):
    fields = {"model": LARGER_MODEL, "max_tokens": 100, "temperature": 0.7, "top_p": 1}
    options = {"headers": server.headers, "timeout": 3600}
    assert post(auditor, f"Write a story about {topic}.", name, options, **fields).ok


def _state_of(auditor, name, server):
    """Once it is settled, or 4,800 tokens have been checked."""
    things = "fox", "ferry", "baker", "storm", "clock", "nurse", "bridge", "comet"
    for which in "a", "an old", "my", "a lost", "a proud", "the last":
        topics = [f"{which} {thing}" for thing in things]
        with ThreadPoolExecutor(len(topics)) as pool:
            list(pool.map(partial(_ask_about, auditor, name, server), topics))
        eventually(lambda: not auditor.provider(name)["pending"], 3600)
        print(found := auditor.provider(name))
        if found["state"] in ("ok", "fraud"):
            break
    return found["state"]
