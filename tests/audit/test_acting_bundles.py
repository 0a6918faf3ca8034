# SPDX-License-Identifier: Apache-2.0
"""`export` and `check`, with the real judge on a model of random logits."""

import json
import re
import socket
import zipfile
from contextlib import closing

import pytest
import requests

from tests.audit.bundles import (
    checked,
    edited,
    export,
    files_of,
    judge,
    lines_of,
    rehashed,
    run,
    toy_records,
    toy_validator,
    write_zip,
)
from tests.audit.troubled import command, record
from tests.support.auditor import Auditor
from tests.support.toy_models import ToyReference, judged
from tests.verify.test_lineup import CHEAT, INT4, REAL, judge_of, recorded
from vllm_audit.config.settings import Config
from vllm_audit.store.database import Database
from vllm_audit.store.retention import Retention
from vllm_verify.judging.self_checking import SelfCheckingJudge

HOSTILE = """<img src onerror>"';$(x).."""
LISTS = "records.jsonl", "verdicts.jsonl", "reference.jsonl"


@pytest.fixture(scope="module")
def faint():
    """Five of the real model's answers, then another model's that are each `honest`."""
    records = toy_records(range(5), 0.02, 30)
    for each in toy_records(range(5, 250), 0.35, 12):
        result, is_spared = judged(each), each["request"]["seed"] % 20 == 0
        if result.verdict == "honest" and (
            result.distance.log10_evidence > 0.3 or is_spared
        ):
            records.append(each)
    return records


@pytest.fixture(scope="module")
def validator():
    with toy_validator() as url:
        yield "--validator", url


@pytest.fixture(scope="module")
def files(faint, validator, tmp_path_factory):
    folder = tmp_path_factory.mktemp("case")
    db = f"sqlite:///{folder}/a.db"
    assert judge(folder, faint, *validator, "--db", db).status == 1
    return files_of(export(folder, db))


def drop_old_texts(db_url, **settings):
    with closing(Database(db_url)) as db:
        Retention(Config(keep_honest_hours=1e-12, **settings), db).apply()


def test_a_pooled_finding_outlives_the_retention_of_honest_texts(
    db_url, faint, validator, tmp_path, monkeypatch
):
    done = judge(tmp_path, faint, *validator, "--db", db_url)
    assert done.status == 1 and " 0 fraud" in done.out, done
    drop_old_texts(db_url)
    done = command(
        tmp_path, "export", "--provider", "acme", "--output", "case.zip", "--db", db_url
    )
    assert done.returncode == 0 and "It holds your prompts" in done.stdout, done
    assert (path := tmp_path / "case.zip").stat().st_mode & 0o777 == 0o600

    with monkeypatch.context() as offline:
        offline.delattr(socket, "getaddrinfo")
        offline.setattr(socket.socket, "connect", None)
        found, shown = checked(path), run("check", path)
    assert found["repeats_fraud"] and found["fingerprint"] in done.stdout
    assert shown.out.startswith("acme: fraud. The finding is repeated.")
    assert "holds prompts" in shown.err
    assert {each["basis"] for each in found["answers"]} == {"lists"}
    assert {each["verdict"] for each in found["answers"]} == {"honest"}
    numbers = [int(each["request_ids"][0][9:]) for each in found["answers"]]
    sent = [each["request"]["seed"] for each in faint]
    assert numbers == sent[sent.index(numbers[0]) :][: len(numbers)] and numbers[0] >= 5

    files = files_of(path)
    report = files["report.html"].decode()
    assert f"chatcmpl-{numbers[0]}" in report and "2026-09-21 14:1" in report
    assert "Question" not in report and b"Question" in files["records.jsonl"]
    assert json.loads(files["policy.json"])["name"] == "default"
    assert not any(validator[1].encode() in data for data in files.values())

    assert (
        run("dismiss", "--provider", "acme", "--note", "x", "--db", db_url).status == 0
    )
    old = checked(export(tmp_path, db_url, "--ledger", 1))
    assert old["dismissed"] and old["answers"] == found["answers"]
    done = run("export", "--provider", "acme", "--output", path, "--db", db_url)
    assert done.status == 2 and checked(path) == old


def test_what_is_gone_or_was_never_recorded_is_not_counted(
    faint, validator, stand_in, tmp_path
):
    db = f"sqlite:///{tmp_path}/a.db"
    judge(tmp_path, faint[:-2], *validator, "--db", db)
    drop_old_texts(db, keep_case=False)
    judge(tmp_path, faint[-2:], *validator, "--db", db)
    found = checked(export(tmp_path, db))
    assert found["state"] == "fraud" and not found["repeats_fraud"]
    assert "no longer kept" in found["limits"][0]

    db = f"sqlite:///{tmp_path}/b.db"
    stand_in.verdict = {
        "evidence": 9,
        "verdict": "fraud",
        "reason": "distance_exceeded",
    }
    judge(tmp_path, [json.loads(record("Hi"))], "--validator", stand_in.url, "--db", db)
    found = checked(export(tmp_path, db))
    assert found["state"] == "fraud" and not found["repeats_fraud"]
    assert "older validator" in found["limits"][0]


def test_a_repeated_answer_counts_once_and_an_honest_bundle_accuses_nobody(
    validator, tmp_path
):
    db, (strong,) = f"sqlite:///{tmp_path}/a.db", toy_records([2], 0.9, 16)
    copies = [
        strong | {"response": strong["response"] | {"id": str(n)}} for n in range(9)
    ]
    assert judge(tmp_path, copies, *validator, "--db", db).status == 3
    found = checked(export(tmp_path, db))
    assert len(found["answers"]) == 9 and 1 < found["log10_evidence"] < 6
    report = files_of(tmp_path / "case.zip")["report.html"]
    assert b"No proof of fraud" in report and not found["repeats_fraud"]


@pytest.mark.parametrize(
    "kind",
    [
        "controlled",
        *(
            pytest.param(n, marks=pytest.mark.slow)
            for n in ("uncontrolled", "recorded")
        ),
    ],
)
def test_a_lineup_is_repeated_from_the_suspects_numbers(kind, tmp_path):
    records, db = [recorded(CHEAT, n) for n in range(16)], f"sqlite:///{tmp_path}/a.db"
    if kind != "recorded":
        records = [{n: each[n] for n in ("request", "response")} for each in records]
    own = ToyReference(noise=REAL.noise), INT4, SelfCheckingJudge
    with toy_validator(judge_of(*own) if kind == "controlled" else judge_of()) as url:
        done = judge(
            tmp_path, records, "--validator", url, "--db", db, "--draw", "vllm"
        )
    assert "nearer to int4" in done.out and " 0 fraud" in done.out
    drop_old_texts(db)
    found = checked(path := export(tmp_path, db))
    assert found["resembles"] == "int4"
    assert found["repeats_fraud"] == (kind == "controlled") == (done.status == 1)
    assert b"<bdi>int4</bdi>" in (files := files_of(path))["report.html"]

    def swap(lines):  # The suspect gets the reference's own numbers.
        *_, real, suspect = lines[0]["choices"][0]["calls"]
        suspect["gave"] = real["gave"]

    if kind != "recorded":
        changed = rehashed(edited(files, "reference.jsonl", swap))
        assert (
            "does not give the evidence" in run("check", write_zip(path, changed)).err
        )


def first_choice(lines):
    return lines[0]["response"]["choices"][0]


def with_shape(lines, shape, content=None):
    ids = lines[0]["choices"][0]["calls"][-1]["gave"]["ids"]
    ids.update(shape=shape, base64=ids["base64"] if content is None else content)


EDITS = {
    "a token": ("records.jsonl", lambda x: first_choice(x)["token_ids"].reverse()),
    "the text": (
        "records.jsonl",
        lambda x: first_choice(x)["message"].update(content="y"),
    ),
    "the prompt": (
        "records.jsonl",
        lambda x: x[0]["request"]["messages"][0].update(content="y"),
    ),
    "the seed": ("records.jsonl", lambda x: x[0]["request"].update(seed=999)),
    "the provider": ("records.jsonl", lambda x: x[0].update(executor="other")),
    "the order": ("records.jsonl", lambda x: x.reverse()),
    "a verdict": ("verdicts.jsonl", lambda x: x[0]["result"].update(verdict="fraud")),
    "the evidence": (
        "verdicts.jsonl",
        lambda x: x[0]["result"]["distance"].update(log10_evidence=9),
    ),
    "an array": ("reference.jsonl", lambda x: with_shape(x, [10**9, 20])),
    "an empty array": ("reference.jsonl", lambda x: with_shape(x, [10**9, 0], "")),
    "the numbers": ("reference.jsonl", lambda x: x[0].update(choices=x[1]["choices"])),
    "the form": ("reference.jsonl", lambda x: x[0].update(choices=[{"policy": []}])),
    "a line": ("reference.jsonl", lambda x: x.pop()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_bundle_does_not_check(files, edit, tmp_path, caplog):
    name, _ = EDITS[edit]
    changed = edited(files, *EDITS[edit])
    done = run("check", write_zip(tmp_path / "a.zip", changed))
    assert done.status == 2 and f"does not check. {name} was changed" in done.err
    done = run("check", write_zip(tmp_path / "a.zip", rehashed(changed)))
    assert done.status == 2 and re.search("does not check. Answer", done.err), done
    assert not caplog.records


def test_a_forger_gains_nothing_by_picking_answers(files, tmp_path):
    path = tmp_path / "a.zip"
    totals = [
        x["entry"]["after"]["distance"]["wealth"][0] for x in lines_of(files, LISTS[1])
    ]
    is_kept = [a < b for a, b in zip([0, *totals], totals, strict=False)]
    assert not all(is_kept)
    picked = {
        name: b"".join(
            x
            for x, keeps in zip(files[name].splitlines(True), is_kept, strict=True)
            if keeps
        )
        for name in LISTS
    }
    whole = checked(write_zip(path, files))["log10_evidence"]
    assert (
        checked(write_zip(path, rehashed(files | picked)))["log10_evidence"]
        <= whole + 1e-9
    )
    twice = {name: files[name].splitlines(True)[0] + files[name] for name in LISTS}
    assert run("check", write_zip(path, rehashed(files | twice))).status == 2


def test_a_bundle_that_was_unpacked_and_zipped_again_checks(files, tmp_path):
    again = {f"case/{name}": data for name, data in files.items()}
    again |= dict.fromkeys(
        ("case/", "case/.DS_Store", "__MACOSX/case/._case.json"), b""
    )
    assert checked(write_zip(tmp_path / "download (1)", again))["repeats_fraud"]


def claiming_a_huge_size(path, files):
    with zipfile.ZipFile(write_zip(path, files), "a") as archive:
        archive.writestr("policy-2.json", b"{}")
        archive.infolist()[-1].file_size = 2**40


def with_two_of_a_name(path, files):
    with zipfile.ZipFile(write_zip(path, files), "a") as archive, pytest.warns():
        archive.writestr("report.html", b"Another")


ZIPS = {
    "over 512 MiB": claiming_a_huge_size,
    "two files of one name": with_two_of_a_name,
    "was added": lambda path, files: write_zip(path, files | {"../\x1b[2Jx": b""}),
    "over 200 files": lambda path, _: write_zip(
        path, dict.fromkeys(map(str, range(300)), b"")
    ),
    "no case.json": lambda path, _: write_zip(path, {"log.jsonl": b""}),
    "another method": lambda path, files: write_zip(path, files, zipfile.ZIP_BZIP2),
    "cut short": lambda path, files: path.write_bytes(
        write_zip(path, files).read_bytes()[:999]
    ),
    "newer vllm-audit": lambda path, files: write_zip(
        path, files | {"case.json": b'{"format": 3}'}
    ),
    "cannot be read": lambda path, files: write_zip(
        path, files | {"case.json": b"[" * 9999}
    ),
    "nest": lambda path, files: write_zip(
        path, rehashed(files | {"policy.json": b"[" * 9999})
    ),
}


@pytest.mark.parametrize("cause", ZIPS)
def test_a_hostile_zip_is_refused(files, cause, tmp_path):
    (folder := tmp_path / "inner").mkdir()
    ZIPS[cause](path := folder / "a.zip", files)
    done = run("check", path)
    assert done.status == 2 and cause in done.err and "\x1b" not in done.err, done
    assert set(tmp_path.rglob("*")) == {folder, path}


def test_hostile_text_stays_text(validator, tmp_path):
    (own,) = toy_records([1], 1.5, 100)
    own["response"]["id"] = HOSTILE + "\u202e\ud800"
    db = f"sqlite:///{tmp_path}/a.db"
    assert judge(tmp_path, [own], *validator, "--db", db, name=HOSTILE).status == 1
    with Auditor(tmp_path, "serve", "--db", db) as auditor:
        assert 'action="/actions/export"' in auditor.get("/").text
        reply = requests.post(f"{auditor.url}/actions/export", {"provider": HOSTILE})
    saving = reply.headers["Content-Disposition"]
    assert re.fullmatch(r'attachment; filename="case-img-src-[-\w]+\.zip"', saving)
    (path := tmp_path / "case.zip").write_bytes(reply.content)
    found, files = checked(path), files_of(path)
    assert found["repeats_fraud"] and found["provider"] == HOSTILE
    assert set(files) == {*LISTS, "case.json", "report.html", "policy.json"}
    report = files["report.html"].decode()
    assert (
        "<img" not in report and report.count("&lt;img") == 3 and "\u202e" not in report
    )
