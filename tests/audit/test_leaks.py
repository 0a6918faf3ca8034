# SPDX-License-Identifier: Apache-2.0
"""A key or an address goes no further than where it was sent."""

import itertools
import json
import random
import re
import string
import zlib
from contextlib import closing

import pytest
import requests
import sqlalchemy as sa
from aiohttp import web

from tests.audit.asking import FRAUD, post
from tests.audit.bundles import export, files_of, run
from tests.audit.troubled import error, record, rows, troubled, validators_of
from tests.support.auditor import Auditor, eventually
from tests.support.ledgers import chat_response
from tests.support.stand_ins import serving
from tests.support.toy_chats import MODEL, ToyChat
from vllm_audit.answers.credentials import without_keys
from vllm_audit.commands import main
from vllm_audit.store.database import Database
from vllm_audit.store.schema import contents
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.wire.credentials import without_credentials

SECRET = "sk-7f3a9c1e5b"
# As LiteLLM, Anthropic and OpenAI take them.
WITH_KEYS = {
    "api_key": SECRET,
    "aws_secret_access_key": SECRET,
    "azure_ad_token": SECRET,
    "extra_headers": {"X-Own": SECRET},
    "user_config": {"model_list": [{"litellm_params": {"api_key": SECRET}}]},
    "mcp_servers": [{"name": "files", "authorization_token": SECRET}],
}


def stored(db_url):
    found = rows(db_url, "SELECT sample FROM contents")
    return b"".join(zlib.decompress(sample) for (sample,) in found).decode()


def test_a_key_in_the_body_reaches_the_provider_alone(watch, stand_in, db_url):
    auditor = watch("--db", db_url)
    assert post(auditor, "My question", **WITH_KEYS).ok
    auditor.checked("acme", 1)
    assert stand_in.requests[0].items() >= WITH_KEYS.items()
    for text in stored(db_url), json.dumps(stand_in.validated):
        assert "My question" in text and SECRET not in text


def test_what_the_model_is_shown_stays():
    schema = {"properties": {"password": {"type": "string"}, "api_key": {}}}
    request = {
        "messages": [{"role": "user", "content": SECRET, "authorization": "a"}],
        "tools": [
            {"function": {"name": "log_in", "parameters": schema, "returns": schema}},
            {"name": "renew", "output_schema": schema},
        ],
        "response_format": {"json_schema": {"schema": schema}},
        "text": {"format": {"schema": schema}},
        "chat_template_kwargs": {"header": "a"},
        "max_tokens": 1,
        "stop_token_ids": [1],
        "prompt_cache_key": "a",
    }
    assert without_credentials(request) == request


def test_a_database_loses_the_keys_that_it_had(stand_in, db_url, tmp_path):
    (log := tmp_path / "acme.jsonl").write_text(record("My question"))
    stand_in.verdict = FRAUD
    main(["import", str(log), "--validator", stand_in.url, "--db", db_url])
    before = json.loads(stored(db_url))
    old = before | {"request": before["request"] | {"api_key": SECRET}}
    with closing(Database(db_url)) as db, db.writing() as tx:
        packed = zlib.compress(json.dumps(old).encode())
        tx.execute(contents.update().values(sample=packed))
        tx.execute(sa.text("UPDATE alembic_version SET version_num = '0004'"))
    assert json.loads(stored(db_url)) == before


def test_a_key_that_a_server_repeats_is_masked(watch, capfd):
    with troubled() as validator:
        validator.fails = lambda _: error(401, f"The key {SECRET} is wrong")
        auditor = watch("--validator", validator.url, env={"VLLM_API_KEY": SECRET})

        def is_refused():
            post(auditor)
            return validators_of(auditor)[validator.url]["trouble"]

        eventually(is_refused)
    logged = capfd.readouterr().err
    assert "The key *** is wrong" in logged and SECRET not in logged


@pytest.mark.parametrize("is_dismissed", [False, True])
def test_a_bundle_has_no_validators_address(stand_in, tmp_path, is_dismissed):
    db, stand_in.verdict = ("--db", f"sqlite:///{tmp_path}/a.db"), {"evidence": 5}
    lines = (record("Hi", executor=name) for name in "ab")
    (log := tmp_path / "log.jsonl").write_text("".join(lines))
    main(["import", str(log), "--validator", stand_in.url, *db])
    if is_dismissed:
        main(["dismiss", "--provider", "a", "--note", "Wrong weights", *db])
    where = "--ledger", "1", "--output", str(path := tmp_path / "a.zip")
    main(["export", "--provider", "a", *where, *db])
    content = b"".join(files_of(path).values()).decode()
    assert "may be the one at fault" in content and stand_in.url not in content


def test_a_bundle_has_no_suspects_address(stand_in, tmp_path):
    problem = "Its server failed. Cannot reach http://gpu-7:80: ('10.1.2.3', 80)."
    raised = {"call": "score by small", "raised": ["reference_failed", problem, "x"]}
    stand_in.verdict = {
        "lineup": [{"name": "small", "problem": problem}],
        "recording": {"policy": PRODUCTION.model_dump(mode="json"), "calls": [raised]},
    }
    db = f"sqlite:///{tmp_path}/a.db"
    (log := tmp_path / "acme.jsonl").write_text(record("Hi") + record("Ho"))
    assert "gpu-7" in run("import", log, "--validator", stand_in.url, "--db", db).out
    content = b"".join(files_of(export(tmp_path, db)).values()).decode()
    assert "small" in content and not re.search(r"gpu-7|10\.1\.2\.3", content)


HEADERS = (
    "Authorization",
    "X-Api-Key",
    "Cookie",
    "Helicone-Auth",
    "X-Amz-Security-Token",
)
PLACES = (
    lambda key: {"api_key": key},
    lambda key: {"api_base": f"https://llm.example/v1?key={key}"},
    lambda key: {"extra_headers": {"X-Own": f"Bearer {key}"}},
    lambda key: {"metadata": {"user_api_key": key}},
    lambda key: {"user_config": {"model_list": [{"aws_secret_access_key": key}]}},
    lambda key: {"mcp_servers": [{"url": f"https://u:{key}@mcp.example"}]},
)
# What a provider makes of its answer, and of all that it was sent.
REPLIES = (
    lambda answer, sent: web.json_response(answer),
    lambda answer, sent: web.json_response(answer | {"debug": sent}),
    lambda answer, sent: web.json_response({"detail": f"Denied: {sent}"}),
    lambda answer, sent: web.json_response(
        {"choices": [{"message": {"content": sent}}]}
    ),
    lambda answer, sent: web.Response(text=f"<h1>Denied</h1>{sent}"),
    lambda answer, sent: web.Response(text=f"data: {json.dumps({'error': sent})}\n\n"),
    lambda answer, sent: error(401, sent),
)


class Planted:
    """A provider and a reference that repeat their keys wherever they can."""

    def __init__(self, seed):
        self.random, self.secrets = random.Random(seed), []
        self.provider, self.reference = ToyChat(error=2), ToyChat()
        self.to_provider, self.to_reference, self.refusal = [], [], None
        self.replies = itertools.cycle(REPLIES)

    def secret(self):
        own = "".join(self.random.choices(string.ascii_letters + string.digits, k=24))
        self.secrets.append(own)
        return self.random.choice(("sk-{}", "{}", "eyJhbGci.{}.c2ln", "{}==")).format(
            own
        )

    def request(self, number):
        question = {"messages": [{"role": "user", "content": f"Question {number}"}]}
        places = self.random.sample(PLACES, 2)
        own = question | places[0](self.secret()) | places[1](self.secret())
        return own | {"model": MODEL, "temperature": 0, "max_tokens": 8}

    async def handle(self, http):
        body = await http.json() if http.can_read_body else {}
        sent = f"{dict(http.headers)} {dict(http.query)} {body}"
        if http.match_info["name"] == "provider":
            self.to_provider.append(sent)
            return next(self.replies)(self.provider.answer(body), sent)
        self.to_reference.append(sent)
        if self.refusal:
            return error(self.refusal, http.headers["Authorization"])
        if http.path.endswith("/chat/completions"):
            return web.json_response(self.reference.answer(body))
        is_listing = http.path.endswith("/models")
        return web.json_response(
            {"data": [{"id": MODEL}]}, status=200 if is_listing else 404
        )


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_no_planted_secret_goes_further(seed, tmp_path, capfd, monkeypatch):
    planted, app = Planted(seed), web.Application()
    app.router.add_route("*", "/{name}/{path:.*}", planted.handle)
    monkeypatch.setenv("VLLM_AUDIT_REFERENCE_KEY", planted.secret())
    db, found = f"sqlite:///{tmp_path}/a.db", {}
    with serving(app) as url:
        reference = "--reference", f"{url}/reference/v1"
        own = *reference, "--provider", f"acme={url}/provider/v1", "--sample-rate", "1"
        with Auditor(tmp_path, "serve", *own, "--db", db) as auditor:
            for number in range(2 * len(REPLIES) + 1):
                if number == 2 * len(REPLIES):
                    eventually(lambda: not auditor.provider("acme")["pending"])
                    planted.refusal = planted.random.choice((401, 500))
                    planted.replies = itertools.repeat(REPLIES[1])
                names = planted.random.sample(HEADERS, 2)
                requests.post(
                    f"{auditor.url}/acme/v1/chat/completions",
                    params={planted.random.choice(("key", "sig")): planted.secret()},
                    headers={name: f"a={planted.secret()}" for name in names},
                    json=planted.request(number),
                )
            eventually(lambda: auditor.provider("acme")["waiting"])
            ids = [own for (own,) in rows(db, "SELECT id FROM answers")]
            paths = "/", "/providers/acme", "/answers", "/api/providers", "/metrics"
            paths += tuple(f"/answers/{n}{end}" for n in ids for end in ("", ".json"))
            found["a page"] = "".join(auditor.get(path).text for path in paths)
        planted.refusal, passed_on = None, planted.secrets[1:]

        (prompts := tmp_path / "prompts").write_text(json.dumps(planted.request(98)))
        baseline = tmp_path / "baseline.json"
        made = run("baseline", *reference, "--prompts", prompts, "--output", baseline)
        pair = {"request": (asked := planted.request(99))}
        prompts.write_text(json.dumps(pair | {"response": ToyChat().answer(asked)}))
        checked = run("check", prompts, *reference)
    assert "1 honest" in checked.out, checked

    found["a log"] = str([capfd.readouterr(), made, checked])
    found["the database"] = stored(db) + (tmp_path / "a.db").read_text("latin-1")
    found["a bundle"] = str(files_of(export(tmp_path, db)))
    found["a baseline"] = baseline.read_text()
    found["the reference"] = str(planted.to_reference).replace(planted.secrets[0], "")
    assert all(secret in str(planted.to_provider) for secret in passed_on)
    for place, text in found.items():
        assert ("***" if place == "a log" else "Question") in text, place
        assert not [secret for secret in planted.secrets if secret in text], place


def test_a_key_that_is_a_word_changes_no_answer():
    response = chat_response("Use a placeholder, such as token-abc123.")
    assert without_keys({}, response, ["Bearer placeholder"])[1] == response
    # To mask it would make the text another than that of its tokens.
    assert "not kept" in without_keys({}, response, ["Bearer token-abc123"])[1]
