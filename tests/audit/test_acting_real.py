# SPDX-License-Identifier: Apache-2.0
"""A bundle repeats what a real engine found, as a reference and as a validator."""

import json
import sysconfig

import pytest
from aiohttp import web

from tests.audit.asking import post
from tests.audit.bundles import (
    as_printed,
    checked,
    commands_in,
    edited,
    export,
    files_of,
    judge,
    rehashed,
    run,
    write_zip,
)
from tests.audit.test_audit_references import SAMPLING, record
from tests.conftest import STORED_POLICY
from tests.support.answers import EOS, artifact_of, ask, swap_token, tokens_of
from tests.support.auditor import EVERY_ANSWER, Auditor
from tests.support.front_ends import MODEL_NAME
from tests.support.hosted import KEY, hosting


@pytest.fixture
def db(tmp_path, tiny_server, monkeypatch):
    for variable in "VLLM_API_KEY", "VLLM_AUDIT_REFERENCE_KEY":
        monkeypatch.setenv(variable, tiny_server.key)
    return f"sqlite:///{tmp_path}/a.db"


@pytest.fixture
def without_the_fork(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))


def bases(found):
    return [each["basis"] for each in found["answers"]]


@pytest.mark.parametrize(
    "option", [pytest.param("--reference", marks=pytest.mark.slow), "--validator"]
)
def test_answers_of_every_shape_are_judged_again(tiny_server, db, tmp_path, option):
    server = tiny_server
    as_text = record(server, max_tokens=6, seed=1, return_token_ids=False)
    listed = record(server, max_tokens=6, seed=2, logprobs=True, top_logprobs=5)
    several = record(server, max_tokens=6, seed=3, n=2, stream=True)
    records = [as_text, listed, several]
    for request in (
        {"prompt": "Once", "max_tokens": 6, "logprobs": 5},
        {"input": "Hi", "max_output_tokens": 2},
    ):
        request |= {"temperature": 0, "model": MODEL_NAME}
        records.append({"request": request, "response": server.chat(request)})
    judge(tmp_path, records, option, f"{server.url}/v1", "--db", db)
    found = checked(path := export(tmp_path, db))
    assert bases(found) == ["lists"] * 5 and not found["repeats_fraud"]
    assert all(each["request_ids"] for each in found["answers"])
    live = run("check", path, "--url", server.url, "--json")
    verdicts = [json.loads(line).get("verdict") for line in live.out.splitlines()]
    assert verdicts[:5] == [each["verdict"] for each in found["answers"]]


def test_from_the_gateway_to_a_bundle(tiny_server, db, tmp_path):
    """The provider may use only a few of the model's tokens."""
    with hosting(tiny_server, "whole") as acme, hosting(tiny_server, "whole") as real:
        acme.before = lambda own: own.update(allowed_token_ids=list(range(1000, 2000)))
        acme.after = lambda _, reply: web.json_response(
            reply, headers={"x-request-id": "r1"}
        )
        options = "--provider", f"acme={acme.url}", "--reference", real.url
        options += "--db", db, *EVERY_ANSWER
        with Auditor(
            tmp_path, "serve", *options, env={"VLLM_AUDIT_REFERENCE_KEY": KEY}
        ) as auditor:
            key = {"headers": {"Authorization": f"Bearer {KEY}"}}
            reply = post(auditor, options=key, seed=1, max_tokens=100, **SAMPLING)
            assert auditor.checked("acme", 1)["state"] == "fraud"
            path = export(tmp_path, db)
    for command in commands_in(files_of(path)["report.html"].decode()):
        done = as_printed(command, tmp_path, SERVER=tiny_server.url, MODEL=MODEL_NAME)
        assert done.status == 1, done
    (answer,) = (found := checked(path))["answers"]
    assert found["repeats_fraud"] and answer["request_ids"] == [
        "r1",
        reply.json()["id"],
    ]
    assert not any(KEY.encode() in data for data in files_of(path).values())


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("draw", ["contract", "vllm"])
def test_the_real_models_pick_is_named(tiny_server, draw, temperature):
    """The provider may not begin as the model does."""
    request = ask(max_tokens=8, top_k=5, seed=1, return_token_ids=True)
    request |= {"temperature": temperature}
    options = {"draw": draw, "per_position": True}
    if draw == "vllm":
        request["inference_id"], options["sampler"] = None, "v2"

    def scores(response):
        return tiny_server.validate(request, response, **options)["distance"][
            "positions"
        ]

    own = scores(honest := tiny_server.chat(request))
    first = (
        tokens_of(honest) if draw == "contract" else honest["choices"][0]["token_ids"]
    )
    other = scores(tiny_server.chat(request | {"logit_bias": {first[0]: -100}}))
    assert "expected" not in own
    assert other["expected"][0] == own["text"][0] != other["text"][0]


def test_tokens_are_shown_in_whole_characters(tiny_server):
    text = "A 🍎 is 苹果, and 🍌 香蕉"
    request = ask(inference_id=None, max_tokens=64)
    response = {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}
    result = tiny_server.validate(request, response, draw="any", per_position=True)
    shown = result["distance"]["positions"]["text"]
    assert "".join(shown) == text and len(shown) > len(text.split()) + 4

    ids = tiny_server.post("/tokenize", {"prompt": text}).json()["tokens"]
    response["choices"][0]["token_ids"] = [*ids, EOS]
    response["choices"][0]["message"]["content"] = text.replace("苹果", "梨")
    assert tiny_server.validate(request, response, draw="any")["expected_text"] == text


def forged(server, change):
    request = ask(max_tokens=24, top_k=5, **SAMPLING)
    change(response := server.chat(request))
    return {"request": request, "response": response}


def swap_one(response):
    swap_token(artifact_of(response)["positions"][3])


def test_scores_under_the_contract_are_weighed_again(
    tiny_server, db, tmp_path, without_the_fork
):
    def change(response):  # The same draws, from logprobs that are not the model's.
        for position in artifact_of(response)["positions"]:
            listed = dict.fromkeys(position["logprobs"], "-20.0")
            position["logprobs"] = listed | {position["token"]: "0.0"}

    options = "--validator", tiny_server.url, "--db", db
    judge(tmp_path, [forged(tiny_server, change)], *options)
    found = checked(path := export(tmp_path, db))
    assert found["repeats_fraud"] and bases(found) == ["scores"], found

    files = files_of(path)
    _, live = commands_in(files["report.html"].decode())
    done = as_printed(live, tmp_path, SERVER=tiny_server.url, MODEL=MODEL_NAME)
    assert done.status == 1, done
    under_format_1 = rehashed(files | {"policy.json": STORED_POLICY.read_bytes()})
    found = checked(write_zip(path, under_format_1))
    assert found["state"] == "fraud" and bases(found) == ["stated"], found

    def calm(lines):
        scores = lines[0]["result"]["distance"]["positions"]
        scores |= {name: scores[name][:1] for name in scores}

    changed = rehashed(edited(files, "verdicts.jsonl", calm))
    assert run("check", write_zip(path, changed)).status == 2


@pytest.mark.slow
def test_a_lineup_beside_the_forks_verdict(tiny_server, db, tmp_path, without_the_fork):
    (config := tmp_path / "a.toml").write_text(
        f'[suspects.twin]\nurl = "{tiny_server.url}/v1"\napi_key_env = "VLLM_API_KEY"'
    )
    options = "--validator", tiny_server.url, "--db", db, "--config", config
    judge(tmp_path, [forged(tiny_server, len), record(tiny_server)], *options)
    assert bases(checked(path := export(tmp_path, db))) == ["scores", "lists"]
    assert files_of(path)["reference.jsonl"].count(b'"score by twin"') == 2


def test_a_contradiction_is_replayed_by_the_fork(tiny_server, db, tmp_path, request):
    done = judge(
        tmp_path,
        [forged(tiny_server, swap_one)],
        "--validator",
        tiny_server.url,
        "--db",
        db,
    )
    assert "replay_mismatch" in done.out
    found = checked(path := export(tmp_path, db))
    assert found["repeats_fraud"] and bases(found) == ["replay"]

    request.getfixturevalue("without_the_fork")
    found = checked(path)
    assert not found["repeats_fraud"] and "needs the fork" in found["limits"][0]


@pytest.mark.slow
def test_the_fork_finds_an_edited_artifact(tiny_server, db, tmp_path):
    judge(
        tmp_path,
        [forged(tiny_server, swap_one)],
        "--validator",
        tiny_server.url,
        "--db",
        db,
    )

    def change(lines):
        swap_token(artifact_of(lines[0]["response"])["positions"][5])

    changed = rehashed(edited(files_of(export(tmp_path, db)), "records.jsonl", change))
    done = run("check", write_zip(tmp_path / "a.zip", changed))
    assert done.status == 2 and "not the one that was judged" in done.err
