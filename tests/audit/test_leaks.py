# SPDX-License-Identifier: Apache-2.0
"""A key or an address goes no further than where it was sent."""

import json
import zlib
from contextlib import closing

import pytest
import sqlalchemy as sa

from tests.audit.asking import FRAUD, post
from tests.audit.bundles import files_of
from tests.audit.troubled import error, record, rows, troubled, validators_of
from tests.support.auditor import eventually
from vllm_audit.commands import main
from vllm_audit.store.database import Database
from vllm_audit.store.schema import contents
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
