# SPDX-License-Identifier: Apache-2.0
"""`import` and `probe` read what they are given, and touch nothing else."""

import gzip
import json
import time

import pytest

from tests.audit.asking import FRAUD, post
from tests.audit.troubled import (
    CLEAN,
    command,
    error,
    prompt_of,
    record,
    rows,
    troubled,
)
from tests.support.answers import ask
from tests.support.auditor import EVERY_ANSWER, Auditor
from tests.support.documents import signed
from vllm_audit.logs.records import is_logged_error, time_of

NOON = 1_767_268_800  # Of 2026-01-01, in UTC.
ERROR = {"error": {"message": "Rate limit reached", "code": 429}}
CHUNK = 'data: {"choices": [{"delta": {"content": "Hi"}}]}\n\n'


@pytest.fixture
def stand_in():
    with troubled() as started:
        yield started


@pytest.fixture
def run(stand_in, tmp_path):
    return lambda *args: command(tmp_path, *args, "--validator", stand_in.url)


def test_a_run_leaves_other_answers_and_their_retention_alone(
    run, stand_in, tmp_path, db_url
):
    acme = "--db", db_url, "--provider", f"acme={stand_in.url}/v1"
    with Auditor(tmp_path, "serve", *acme, *EVERY_ANSWER) as auditor:
        with Auditor(tmp_path, "work", *acme, "--validator", stand_in.url):
            post(auditor, "Checked")
            auditor.checked("acme", 1)
        post(auditor, "Waiting")
    query = "SELECT id, verdict, due_at, attempts FROM answers JOIN contents USING (id)"
    before = set(rows(db_url, query))
    assert {verdict for _, verdict, *_ in before} == {"honest", None}

    (tmp_path / "log.jsonl").write_text("".join(record(f"Old {n}") for n in range(3)))
    (tmp_path / "a.toml").write_text("keep_honest_hours = 0\nkeep_verdicts = 1")
    stand_in.verdict = CLEAN
    for args in ("import", "log.jsonl"), ("probe", "--model", "m", "--budget", "1"):
        done = run(*args, *acme, "--config", "a.toml")
        assert done.returncode == 0 and "acme: ok" in done.stdout, done
    prompts = list(map(prompt_of, stand_in.validated))
    assert len(prompts) == 5 and "Waiting" not in prompts
    assert set(rows(db_url, query)) == before  # Only the runs' own texts are gone.


def test_import_reads_a_log_as_it_was_meant(run, stand_in, tmp_path):
    signed = {"signature": "ab" * 64, "public_key": "02" + "cd" * 32}
    log = (
        record("Signed", **signed, timestamp="2026-01-01T13:00:00+01:00")
        + record("Limited", response=ERROR)
        + record("Down", response="Bad Gateway", status=502)
    )
    (tmp_path / "acme.jsonl").write_text(log)
    (tmp_path / "acme.jsonl.gz").write_bytes(gzip.compress(log.encode()))
    done = run("import", "acme.jsonl", "acme.jsonl.gz")
    assert "1 queued, 1 known already, 0 unreadable" in done.stdout
    assert "4 logged errors" in done.stdout
    (body,) = stand_in.validated
    assert body.items() >= signed.items()
    query = "SELECT provider, created_at, verdict FROM answers"
    url = f"sqlite:///{tmp_path}/vllm-audit.db"
    assert rows(url, query) == [("acme", NOON, "honest")]


@pytest.mark.parametrize(
    ("fields", "is_error"),
    [
        ({"response": ERROR}, True),
        ({"response": json.dumps(ERROR)}, True),
        ({"response": f"data: {json.dumps(ERROR)}\n\n"}, True),
        ({"response": {"object": "error", "message": "Too long"}}, True),
        ({"response": {"detail": "Not Found"}, "status_code": "404"}, True),
        ({"error": "Timed out"}, True),
        ({"response": {}}, False),
        ({"response": "Nonsense", "status": 200}, False),
        ({"response": {"error": None, "output": [{}]}}, False),
        ({"response": ERROR | {"choices": [{}]}, "status": 500}, False),
        ({"response": f"data: {json.dumps(ERROR)}\n\n{CHUNK}"}, False),
        ({"response": [ERROR, {"choices": [{}]}]}, False),
    ],
)
def test_an_error_is_no_answer_and_hides_none(fields, is_error):
    assert is_logged_error(fields) is is_error


@pytest.mark.parametrize(
    ("fields", "seconds"),
    [
        ({"time": NOON, "response": {"created": 5}}, NOON),
        ({"timestamp": NOON * 1000}, NOON),
        ({"created_at": "2026-01-01 12:00:00"}, NOON),
        ({"time": "noon", "response": {"created": NOON}}, NOON),
        ({"response": f'data: {{"created": {NOON}}}\n\ndata: [DONE]\n\n'}, NOON),
        ({"time": "2999-01-01"}, None),
        ({"time": float("nan"), "timestamp": [1], "created": -1e300}, None),
    ],
)
def test_a_records_time(fields, seconds):
    assert time_of({"response": {}} | fields) == seconds


def test_import_keeps_within_the_queue(run, tmp_path):
    (tmp_path / "acme.jsonl").write_text("".join(record(str(i)) for i in range(7)))
    (tmp_path / "a.toml").write_text("max_pending = 3")
    args = "import", "acme.jsonl", "--config", "a.toml"
    done = command(tmp_path, *args)
    assert done.returncode == 2 and "The queue is full" in done.stderr
    stdout = run(*args).stdout
    assert "4 queued, 3 known already" in stdout and "7 honest" in stdout


@pytest.mark.slow
def test_import_names_the_validators_trouble_and_can_be_repeated(
    run, stand_in, tmp_path
):
    (tmp_path / "acme.jsonl").write_text(record("One") + record("Two"))
    stand_in.fails = lambda _: error(404)
    done = run("import", "acme.jsonl")
    assert done.returncode == 3 and "acme: unchecked" in done.stdout
    assert "does not serve the model `m`, with 2 answers waiting" in done.stdout
    stand_in.fails, stand_in.verdict = lambda _: None, FRAUD | {"evidence": 12}
    done = run("import", "acme.jsonl", "--webhook", f"{stand_in.url}/hook")
    assert done.returncode == 1 and "2 fraud" in done.stdout
    assert stand_in.notices[-1]["state"] == "fraud"


def test_import_exits_3_while_the_validator_is_in_doubt(run, stand_in, tmp_path):
    (tmp_path / "log.jsonl").write_text("".join(record("Hi", executor=n) for n in "ab"))
    stand_in.verdict = {"evidence": 5}
    done = run("import", "log.jsonl")
    assert done.returncode == 3 and "may be the one at fault" in done.stdout


def test_probe_waits_as_it_is_told(run, stand_in):
    asked_at, wait = [], "2"

    async def limited(http):
        asked_at.append(time.monotonic())
        if len(asked_at) == 1:
            return error(429, **{"Retry-After": wait})
        return await stand_in.answer(http)

    stand_in.misbehaviour, stand_in.verdict = limited, CLEAN
    args = "probe", f"--provider=acme={stand_in.url}/v1", "--model=m", "--budget=12"
    done = run(*args)
    assert done.returncode == 0 and "acme: ok" in done.stdout, done
    assert asked_at[1] - asked_at[0] >= 2

    asked_at, wait = [], "86400"
    done = run(*args)
    assert done.returncode == 2 and "a wait of 86,400 s" in done.stderr


def test_import_before_the_real_validator(server, tmp_path, monkeypatch):
    request = ask(max_tokens=4)
    answer = {"request": request, "response": server.chat(request)}
    deep = json.dumps(answer["response"])[:-1] + f', "x": {"[" * 130}{"]" * 130}}}'
    signature = {n: signed(answer)[n] for n in ("signature", "public_key")}
    records = {
        "signed": answer | signature,
        "forged": answer | signature | {"signature": "ab" * 64},
        "deep": answer | {"response": deep},
        "refused": answer | {"request": request | {"messages": "Hi"}},
    }
    lines = (json.dumps(each | {"executor": n}) for n, each in records.items())
    (tmp_path / "log.jsonl").write_text("\n".join(lines))
    monkeypatch.setenv("VLLM_API_KEY", server.key)
    done = command(tmp_path, "import", "log.jsonl", "--validator", server.url)
    query = "SELECT provider, verdict, reason FROM answers JOIN contents USING (id)"
    assert set(rows(f"sqlite:///{tmp_path}/vllm-audit.db", query)) == {
        ("signed", "honest", None),
        ("forged", "inconclusive", "bad_signature"),
        ("deep", "inconclusive", "malformed_response"),
        ("refused", "refused", None),
    }, done
    assert "refuses the requests" in done.stdout
