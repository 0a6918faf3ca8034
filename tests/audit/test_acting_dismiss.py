# SPDX-License-Identifier: Apache-2.0
"""A new ledger, from the command and from the page."""

import re
from contextlib import closing

import pytest
import requests

from tests.audit.asking import FRAUD, post
from tests.audit.troubled import command, record, rows
from tests.support.auditor import eventually
from vllm_audit.commands import main
from vllm_audit.config.settings import Config
from vllm_audit.store.database import Database
from vllm_audit.store.retention import Retention
from vllm_audit.store.standings import summaries

HOSTILE = '<script>alert("x")</script>\u202e'
VERDICTS = "honest", "fraud", "inconclusive"


def act(auditor, action, headers=None, **fields):
    return requests.post(
        f"{auditor.url}/actions/{action}",
        data={"provider": "acme", "note": "Why"} | fields,
        headers=auditor.headers | (headers or {}),
        allow_redirects=False,
    )


@pytest.fixture
def run(db_url, stand_in, tmp_path, capsys):
    """Commands in this process. `run.judge` imports an answer for each evidence."""

    def run(*args):
        return main([*args, "--db", db_url])

    def judge(name, *evidence, **verdict):
        for each in evidence:
            run.count += 1
            (path := tmp_path / f"{name}.json").write_text(record(f"{run.count}"))
            stand_in.verdict = {"evidence": each} | verdict
            run("import", str(path), "--validator", stand_in.url)

    def states():
        with closing(Database(db_url)) as db:
            return {each.name: each.state for each in summaries(db, ())}

    def retain(**settings):
        with closing(Database(db_url)) as db:
            Retention(Config(keep_honest_hours=1e-12, **settings), db).apply()
        kept = "SELECT number FROM answers JOIN contents USING (id) ORDER BY number"
        return [number for (number,) in rows(db_url, kept)]

    run.count, run.judge, run.states, run.retain = 0, judge, states, retain
    return run


def test_a_dismissal_while_the_gateway_runs(db_url, watch, stand_in, tmp_path):
    stand_in.verdict = FRAUD | {"evidence": 5}
    auditor = watch("--db", db_url, "--webhook", f"{stand_in.url}/hook")
    for prompt in "ab":
        post(auditor, prompt, temperature=0)
    assert auditor.checked("acme", 2)["state"] == "fraud"

    dismiss = "dismiss", "--provider", "acme", "--db", db_url, "--note"
    assert command(tmp_path, *dismiss, HOSTILE).returncode == 0
    found = auditor.provider("acme")
    assert (found["state"], found["fraud"], found["log10_evidence"]) == (
        "unchecked",
        0,
        0,
    )
    (old,) = found["history"]
    assert (old["state"], old["fraud"], old["note"]) == ("fraud", 2, HOSTILE)
    page = auditor.get("/").text
    assert "&lt;script&gt;alert" in page and "\u202e" not in page
    eventually(
        lambda: stand_in.notices and stand_in.notices[-1]["state"] == "unchecked"
    )
    assert stand_in.notices[-1]["previous_state"] == "fraud"
    refusal = re.sub("<.*?>", "", act(auditor, "dismiss").text)
    assert "no verdict to dismiss" in refusal

    for prompt in "ab":  # The same prompts count anew.
        post(auditor, prompt, temperature=0)
    assert auditor.checked("acme", 2)["state"] == "fraud"
    numbers = rows(db_url, "SELECT number FROM answers ORDER BY number")
    assert numbers == [(1,), (2,), (3,), (4,)]

    stand_in.verdict = {}
    assert act(auditor, "judge-again", ledger=1).status_code == 303  # A second click.
    assert auditor.provider("acme")["state"] == "fraud"
    assert act(auditor, "judge-again", ledger=3).status_code == 400
    assert act(auditor, "judge-again", ledger=2).status_code == 303
    found = auditor.checked("acme", 2)
    assert [found[verdict] for verdict in VERDICTS] == [2, 0, 0]
    assert found["log10_evidence"] < 0 and found["history"][1]["judged_again"] == 2

    assert main([*dismiss, "All", "--judge-again", "--ledger", "1"]) == 0
    assert auditor.checked("acme", 4)["honest"] == 4


@pytest.mark.parametrize("env", [{}, {"VLLM_AUDIT_KEY": "key"}], ids=["open", "key"])
def test_no_other_site_can_act(watch, stand_in, env):
    stand_in.verdict = FRAUD | {"evidence": 9}
    auditor = watch(env=env)
    assert post(auditor).headers["Content-Security-Policy"] == "sandbox"
    auditor.checked("acme", 1)
    elsewhere = [
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Authorization": ""} if env else {"Host": "rebound.example"},
    ]
    for action in "dismiss", "judge-again", "export":
        for headers in elsewhere:
            assert act(auditor, action, headers).status_code in (401, 403), headers
        assert auditor.get(f"/actions/{action}?provider=acme&note=x").status_code in (
            404,
            405,
        )
    for wrong in (
        {"note": " "},
        {"provider": HOSTILE},
        {"provider": "\0"},
        {"ledger": "x"},
    ):
        reply = act(auditor, "dismiss", **wrong)
        assert reply.status_code == 400 and "<script>alert" not in reply.text
    assert auditor.provider("acme")["state"] == "fraud"
    assert act(auditor, "dismiss", {"Origin": auditor.url}).status_code == 303
    assert auditor.provider("acme")["state"] == "unchecked"


def test_to_dismiss_one_provider_convicts_no_other(run):
    run.judge("acme", 5)
    for name in "other", "acme":
        run.judge(name, 9, **FRAUD)
    assert run.states() == {"acme": "suspect", "other": "suspect"}
    assert run("dismiss", "--provider", "acme", "--note", "Wrong weights") == 0
    assert run.states() == {"acme": "unchecked", "other": "suspect"}


def test_honest_answers_are_kept_while_they_make_a_case(run):
    run.judge("acme", -3, 2.5, 2.5)
    assert run.retain() == [2, 3]
    run.judge("acme", *[-30] * 3)
    assert run.retain(keep_case=False) == []


def test_answers_that_were_kept_for_looking_bad_are_not_added_up(run, db_url, capsys):
    run.judge("acme", -3, 2.5, 2.5, 2.5, 2.5)
    assert run.retain() == [2, 3, 4, 5] and run.states() == {"acme": "fraud"}
    assert run("dismiss", "--provider", "acme", "--note", "?", "--judge-again") == 0
    assert "4 will get a verdict but add no evidence" in capsys.readouterr().out
    run.count = 1
    run.judge("acme", 2.5, 2.5, 2.5, 2.5)  # To import them again is to wait for them.
    assert rows(db_url, "SELECT max(number) FROM answers") == [(9,)]
    assert run.states() == {"acme": "unchecked"}


def test_a_wrong_call_changes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    dismiss = ["dismiss", "--provider", "acme", "--note", "x"]
    assert main(dismiss) == 2 and not list(tmp_path.iterdir())
    assert "There is no vllm-audit.db here" in capsys.readouterr().err
    (tmp_path / "vllm-audit.db").touch()
    assert main(dismiss) == 2
    assert "no verdict on a provider named 'acme'" in capsys.readouterr().err
