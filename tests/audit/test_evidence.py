# SPDX-License-Identifier: Apache-2.0
"""A bundle and a download in a stranger's hands: as they are, edited, or old."""

import copy
import json
import random
import shutil
from contextlib import contextmanager

import pytest
import requests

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
    text_of,
    toy_records,
    toy_validator,
    write_zip,
)
from tests.release.stored import SAMPLES
from tests.support import ledgers
from tests.support.stand_ins import serving
from tests.support.toy_chats import MODEL, ToyChat, chat_app
from tests.support.toy_models import ToyEngine, ToyReference, toy_request
from tests.support.watching import default_judge
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import DEFAULT, PRODUCTION
from vllm_verify.references.own_prompts import is_own_request, make_question

NARROW = DEFAULT.model_copy(update={"name": "own", "noise": DEFAULT.noise.scaled(0.05)})


@contextmanager
def audited(folder, records, own_judge):
    with toy_validator(own_judge) as url:
        db = f"sqlite:///{folder}/a.db"
        judge(folder, records, "--validator", url, "--db", db)
        yield db, url


def with_manifest(files, **changes):
    manifest = json.loads(files["case.json"]) | changes
    return rehashed(files | {"case.json": json.dumps(manifest).encode()})


@pytest.mark.parametrize(("policy", "error"), [(DEFAULT, 0.5), (NARROW, 0.08)])
def test_the_printed_commands_give_the_same_verdict(policy, error, tmp_path):
    """By then the server has the wide policy, under which the answer is honest."""
    own = Judge(ToyReference(), policy)
    (record,) = toy_records([1], error, 400)
    with audited(tmp_path, [record], own) as (db, url):
        own.policy = PRODUCTION
        with ledgers.site(db, validators=[{"url": url, "api_key_env": "KEY"}]) as site:
            answer = requests.get(f"{site.url}/answers").text.split("/answers/")[1][:32]
            page = requests.get(f"{site.url}/answers/{answer}").text
            saved = requests.get(f"{site.url}/answers/{answer}.json")
        (tmp_path / f"{answer}.json").write_bytes(saved.content)
        (command,) = commands_in(page)
        done = as_printed(command, tmp_path, KEY="own")
        assert done.status == 1 and "distance_exceeded" in done.out, done
        assert f"`{policy.name}`" in done.out

        path = export(tmp_path, db)
        offline, _ = commands_in(files_of(path)["report.html"].decode())
        assert "The finding is repeated" in as_printed(offline, tmp_path).out
        assert as_printed(f"{offline} --url {url}", tmp_path).status == 1
        assert run("check", path, "--policy", "production").status == 3

        if policy is NARROW:  # Only the reader can accept so narrow a policy.
            for untrusting in command, offline, f"{offline} --url {url}":
                done = as_printed(untrusting.replace("--trust-policy", ""), tmp_path)
                assert done.status != 1 and "not a built-in one" in done.out, done


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    """It is as noisy as FP8, and so is its reference."""
    folder, records = tmp_path_factory.mktemp("honest"), []
    for number in range(4):
        request = toy_request(number, max_tokens=48, temperature=number % 2)
        response = ToyEngine(0, logprobs="own", noise=(0.3, 1)).answer(request)
        records.append({"request": request, "response": response, "draw": "vllm"})
    with audited(folder, records, default_judge(0.6)) as (db, _):
        return files_of(export(folder, db))


def test_another_bound_is_refused(honest, tmp_path):
    def loosen(lines):
        lines[-1]["entry"]["after"]["false_fraud_bound"] = 0.5

    done = run("check", write_zip(path := tmp_path / "a.zip", honest))
    assert (
        "`production`, which is built in" in done.out and "1,000,000 to 1" in done.out
    )
    forged = with_manifest(edited(honest, "verdicts.jsonl", loosen), state="fraud")
    done = run("check", write_zip(path, forged))
    assert (done.status, done.out) == (2, "")
    assert "1 in 2, and not the built-in" in done.err and "`production`" in done.err


WORDS = (
    "fraud",
    "usage_mismatch",
    "contract",
    "any",
    "sound",
    "default",
    "v2",
    "ab" * 32,
)


def paths_in(value, path=()):
    """To each value. `...` stands for every item of a list."""
    if isinstance(value, dict) and value:
        return {own for n in value for own in paths_in(value[n], (*path, n))}
    if isinstance(value, list) and value:
        return {own for each in value for own in paths_in(each, (*path, ...))}
    return {path}


def changed(value, path, change):
    if not path:
        return change(value)
    if path[0] is ... and isinstance(value, list):
        return [changed(each, path[1:], change) for each in value]
    if isinstance(value, dict):
        return value | {path[0]: changed(value.get(path[0]), path[1:], change)}
    return value


def changes_of(rng):
    factor, word = rng.choice((0, -1, 1e-3, 0.1, 30, 1e9)), rng.choice(WORDS)

    def change(value):
        if isinstance(value, bool):
            return not value
        if isinstance(value, int | float):
            return type(value)((value or 1) * factor)
        if isinstance(value, str) and len(value) > 100:  # An array's bytes.
            return value[64:128] + value[:64] + value[128:]
        return word

    return change


def edits_of(files):
    """Each value, and those promises that the bundle does not have."""
    documents = {
        name: [*map(json.loads, data.splitlines())]
        if "jsonl" in name
        else json.loads(data)
        for name, data in files.items()
        if "json" in name
    }
    paths = paths_in(documents) | {
        ("records.jsonl", ..., n) for n in ("sampler", "profile")
    }
    return documents, sorted(paths, key=str)


@pytest.mark.parametrize("share", [0.12, pytest.param(3, marks=pytest.mark.slow)])
def test_no_edit_accuses_an_honest_provider_in_silence(honest, tmp_path, share):
    """The forger also claims a finding, and that another release made the bundle."""
    rng, path = random.Random(0), tmp_path / "a.zip"
    documents, paths = edits_of(honest)
    before = checked(write_zip(path, honest))
    assert before["today"]["state"] in ("ok", "unchecked") and len(paths) > 200
    statuses = set()
    for place in (
        rng.sample(paths * 3, int(share * len(paths))) if share < 1 else paths * share
    ):
        own = copy.copy(documents)
        state = rng.choice(("fraud", "suspect"))
        own["case.json"] = own["case.json"] | {"state": state, "judge": None}
        files = {
            name: "\n".join(
                map(json.dumps, each if "jsonl" in name else [each])
            ).encode()
            for name, each in changed(own, place, changes_of(rng)).items()
        }
        done = run("check", write_zip(path, rehashed(honest | files)), "--json")
        statuses.add(done.status)
        if done.status != 2 and (found := json.loads(done.out))["repeats"]:
            assert found["assumptions"] != before["assumptions"], place
    assert statuses == {2, 3}


def test_a_bundle_of_another_release_opens(tmp_path):
    files = files_of(shutil.copy(SAMPLES / "case.zip", path := tmp_path / "a.zip"))
    done = run("check", path)
    assert done.out.startswith("bargain: fraud. The finding is repeated.")
    assert "today's judge says fraud" in done.out and "`default`" in done.out

    newer = with_manifest(files | {"more.txt": b""}, format=9)
    newer = with_manifest(newer, sha256=dict.fromkeys(newer.keys() - {"case.json"}))
    assert checked(write_zip(path, newer))["repeats_fraud"]

    def weaken(lines):
        lines[0]["result"]["distance"]["log10_evidence"] -= 1

    done = run(
        "check", write_zip(path, rehashed(edited(files, "verdicts.jsonl", weaken)))
    )
    assert done.status == 1 and "1 answer came out otherwise than stated" in done.out

    def forget(lines):
        del lines[0]["choices"][0]["calls"][0]

    done = run(
        "check", write_zip(path, rehashed(edited(files, "reference.jsonl", forget)))
    )
    assert (
        done.status == 3
        and "was not recorded" in done.out
        and "--reference" in done.out
    )


def test_the_report_leads_with_the_overbilled_answers(tmp_path):
    records = toy_records(range(14), 0.02, 32)
    for each in records[10:]:
        each["response"]["usage"]["completion_tokens"] = 52
    with audited(tmp_path, records, Judge(ToyReference(), PRODUCTION)) as (db, _):
        path = export(tmp_path, db)
    report = text_of(files_of(path)["report.html"].decode())
    lead = report.partition("All 14 answers")[0]
    assert lead.count("Billed 52 output tokens, where there were 32.") == 4
    assert lead.count("chatcmpl-") == 4 and "Answers from toy" in lead
    assert "Correct the bill" in report and "checkpoint" not in report
    assert "Question" not in report
    assert run("check", path).out.startswith("acme: suspect. The finding is repeated.")


def test_a_fault_that_needs_no_reference_is_shown_and_repeated(tmp_path):
    records = toy_records(range(8), 0.02, 24)
    for each in records[2:]:
        each["request"]["max_tokens"] = 100
    with audited(tmp_path, records, Judge(ToyReference(), PRODUCTION)) as (db, _):
        path = export(tmp_path, db)
    lead = text_of(files_of(path)["report.html"].decode()).partition("All 8")[0]
    assert lead.count("It was cut at 24 tokens") == lead.count("chatcmpl-") == 6
    assert checked(path)["repeats"]


@pytest.mark.parametrize("source", ["--reference", "--baseline"])
def test_a_bundle_of_our_own_prompts_has_no_users_text(source, tmp_path):
    """The probe is the one that the page prints. Both references only chat."""
    db, cheat = f"sqlite:///{tmp_path}/a.db", ToyChat(error=2)
    with serving(chat_app({"real": ToyChat(), "acme": cheat})) as url:
        address = place = f"{url}/real/v1"
        if source == "--baseline":
            place = str(tmp_path / "baseline.json")
            run("baseline", "--reference", address, "--count", 30, "--output", place)
        request = toy_request(1, model=MODEL, temperature=0, max_tokens=8)
        record = {"request": request, "response": cheat.answer(request)}
        judge(tmp_path, [record], source, place, "--db", db)
        own = "export", "--provider", "acme", "--output", tmp_path / "a.zip", "--db", db
        assert "Probe it first" in run(*own, "--own-prompts").err

        reference = {"url" if place == address else "baseline": place}
        providers = {"acme": {"url": f"{url}/acme/v1"}}
        with ledgers.site(db, providers=providers, references=[reference]) as site:
            (probe,) = commands_in(requests.get(f"{site.url}/providers/acme").text)
        assert "acme: suspect" in as_printed(probe, tmp_path).out

        assert "Question" in str(files_of(export(tmp_path, db)))
        files = files_of(export(tmp_path, db, "--own-prompts"))
        assert "Question" not in str(files) and url not in str(files)
        offline, live = commands_in(report := files["report.html"].decode())
        assert "do not match the model" in report and "the real model's is" in report
        assert "suspect. The finding is repeated." in as_printed(offline, tmp_path).out
        done = as_printed(live, tmp_path, SERVER=address, MODEL=MODEL)
        assert done.status == 3 and " suspect" in done.out, done


def test_only_a_request_of_ours_is_taken_for_one():
    for _ in range(200):
        assert is_own_request(own := make_question() | {"model": "m", "seed": 1})
    turns, text = own["messages"], own["messages"][0]["content"]
    for change in (
        {"user": "ann@example.com"},
        {"messages": [{"role": "system", "content": "Ann"}, *turns]},
        {"messages": [turns[0] | {"name": "Ann"}]},
        {"messages": [turns[0] | {"content": f"{text} Ann"}]},
    ):
        assert not is_own_request(own | change)
