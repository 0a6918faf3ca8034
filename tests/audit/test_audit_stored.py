# SPDX-License-Identifier: Apache-2.0
"""A real database of each revision, and a config with every key, open whole."""

import hashlib
import json
import re
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.command import upgrade
from alembic.config import Config as AlembicConfig

from tests.audit.asking import FRAUD, post
from tests.support.answers import profile_of
from tests.support.auditor import Auditor, eventually
from tests.support.stand_ins import PROFILE
from vllm_audit.config.settings import Config
from vllm_audit.store.database import Database
from vllm_audit.store.retention import Retention
from vllm_audit.store.schema import judgements
from vllm_audit.store.standings import summaries

FIXTURES = Path(__file__).with_name("fixtures")
DUMPS = sorted(FIXTURES.glob("revision-*.sql"))
# What that release showed of 6df788a.db, which it wrote in front of SmolLM2-135M.
SHOWN = json.loads((FIXTURES / "6df788a.json").read_text())
VERDICTS = "honest", "fraud", "inconclusive"


@pytest.mark.parametrize("dump", DUMPS, ids=lambda path: path.stem)
def test_a_stored_database_goes_on(watch, tmp_path, dump):
    with closing(sqlite3.connect(tmp_path / "vllm-audit.db")) as database:
        database.executescript(dump.read_text())
    (tmp_path / "a.toml").write_text("keep_honest_hours = 1e6")
    auditor = watch("--config", "a.toml")
    found = auditor.provider("acme")
    assert (found["honest"], found["tokens_checked"]) == (1, 3)
    assert found["state"] == "unchecked"  # Three tokens earn no `ok`.
    listing = auditor.get("/answers?provider=acme&verdict=honest").text
    (answer,) = re.findall(r"/answers/\w+", listing)
    assert auditor.get(f"{answer}.json").json()["request"]["max_tokens"] == 3

    post(auditor)
    assert auditor.checked("acme", 2)["honest"] == 2


@pytest.fixture
def reopen(tmp_path):
    """Starts an auditor on a copy of the released database."""
    path = shutil.copy(FIXTURES / "6df788a.db", tmp_path / "vllm-audit.db")
    with closing(sqlite3.connect(path)) as database, database:
        # A notice is given up after a day.
        database.execute("UPDATE notices SET created_at = ? + rowid", [time.time()])
    options = "serve", "--keep-honest-hours", "1e6"
    return lambda *args, **more: Auditor(tmp_path, *options, *args, **more)


def listed(auditor, provider, verdict):
    listing = auditor.get(f"/answers?provider={provider}&verdict={verdict}").text
    return set(re.findall(r"/answers/(\w+)", listing))


def test_a_released_database_shows_all_that_it_held(reopen):
    with reopen() as auditor:
        overview = auditor.get("/").text
        for shown in SHOWN["providers"]:
            name, found = shown["name"], auditor.provider(shown["name"])
            assert name in overview
            assert (found["state"] == "fraud") == (shown["state"] == "fraud")
            for field in shown.keys() - {"name", "state"}:
                assert found[field] == pytest.approx(shown[field]), (name, field)
            for verdict in VERDICTS:
                assert listed(auditor, name, verdict) == {
                    answer_id
                    for answer_id, answer in SHOWN["answers"].items()
                    if (answer["provider"], answer["verdict"]) == (name, verdict)
                }
        for answer_id, answer in SHOWN["answers"].items():
            page = auditor.get(f"/answers/{answer_id}")
            assert page.ok and answer["provider"] in page.text
            assert (answer["reason"] or "") in page.text
            saved = auditor.get(f"/answers/{answer_id}.json").json()
            text = json.dumps([saved["request"], saved["response"]], sort_keys=True)
            assert hashlib.sha256(text.encode()).hexdigest() == answer["sha256"]
            assert saved["executor"] == answer["provider"]
            assert saved["draw"] == answer["draw"]


def test_the_migration_keeps_every_row_outside_the_new_bounds(db_url, tmp_path):
    """The released rows, in the released tables of each kind of database."""
    source = shutil.copy(FIXTURES / "6df788a.db", tmp_path / "released.db")
    target = sa.create_engine(db_url.replace("postgresql:", "postgresql+psycopg:"))
    tables, released = sa.MetaData(), {}
    with closing(sqlite3.connect(source)) as old, target.begin() as tx:
        settings = AlembicConfig(attributes={"connection": tx})
        settings.set_main_option("script_location", "vllm_audit.store:migrations")
        upgrade(settings, "0001")
        tables.reflect(tx, only=lambda name, _: name != "alembic_version")
        for name, table in tables.tables.items():
            released[table] = old.execute(f"SELECT * FROM {name}").fetchall()
            tx.execute(table.insert().values(released[table]))
    target.dispose()

    tight = Config(keep_honest_hours=1e6, keep_verdicts=1, keep_evidence=1)
    with closing(Database(db_url)) as db:
        Retention(tight, db).apply()
        with db.reading() as tx:
            for table, rows in released.items():
                if table.name != "notices":  # They are over a day old.
                    assert set(tx.execute(table.select())) == set(rows), table.name
            convicted = tx.scalars(sa.select(judgements.c.provider)).all()
        found = {summary.name: summary for summary in summaries(db, ())}
    assert convicted == ["bargain"] and found["bargain"].state == "fraud"
    assert all(summary.backlog[0].size for summary in found.values())


def test_its_notices_are_delivered_and_its_pin_is_sent(reopen, stand_in):
    provider = "--provider", f"acme={stand_in.url}/v1"
    stand_in.profile = SHOWN["pin"]
    with reopen(*provider, "--webhook", f"{stand_in.url}/hook") as auditor:
        eventually(lambda: len(stand_in.notices) >= len(SHOWN["notices"]), 30)
        assert stand_in.notices == SHOWN["notices"]

        def pin_sent():
            post(auditor, model="HuggingFaceTB/SmolLM2-135M-Instruct")
            return stand_in.requests[-1].get("profile")

        assert eventually(pin_sent, 30) == SHOWN["pin"]


def test_its_waiting_answers_get_verdicts(reopen, server):
    env = {"VLLM_API_KEY": server.key}
    with reopen("--validator", server.url, env=env) as auditor:
        for shown in SHOWN["providers"]:
            name, total = shown["name"], sum(shown[n] for n in (*VERDICTS, "pending"))
            found = auditor.checked(name, total)
            # A profile names vLLM's version, so a later validator has another.
            is_stale = name == "acme" and profile_of(server) != SHOWN["pin"]
            verdict = "inconclusive" if is_stale else "honest"
            assert found[verdict] == shown[verdict] + shown["pending"], found
            assert (found["state"] == "fraud") == (shown["state"] == "fraud")


def test_a_config_with_every_key(stand_in, tmp_path):
    text = (FIXTURES / "every-key.toml").read_text()
    (tmp_path / "a.toml").write_text(
        text.replace("http://127.0.0.1:8000", stand_in.url)
    )
    stand_in.verdict = FRAUD
    env = {"ACME_KEY": "acme-key", "VALIDATOR_KEY": "validator-key"}
    with Auditor(tmp_path, "serve", "--config", "a.toml", env=env) as auditor:
        post(auditor, model="acme-small")
        assert auditor.checked("acme", 1)["fraud"] == 1
        eventually(lambda: stand_in.notices, 30)
    assert stand_in.keys == ["Bearer acme-key"]
    assert stand_in.requests[0]["profile"] == PROFILE
    (validated,) = stand_in.validated
    assert (validated["model"], validated["draw"]) == ("org/small", "contract")
    assert (tmp_path / "audit.db").exists()
