# SPDX-License-Identifier: Apache-2.0
"""`vllm validate check` keeps one ledger for each executor."""

import base64

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from tests.support.saved_answers import (
    Reply,
    made_up_record,
    made_up_result,
    stand_in_server,
)
from tests.v1.validation.cli_runner import check, save, validate

RECORDS = [made_up_record(f"id-{index}", length=1) for index in range(104)]


def check_scored(tmp_path, records, *options, evidence=2, **fields):
    """`evidence` is one value for all, or one for each of RECORDS."""

    def answer(body, request):
        index = int(body["request"]["inference_id"].removeprefix("id-"))
        value = evidence[index] if isinstance(evidence, list) else evidence
        return Reply(made_up_result(body, value) | fields)

    with stand_in_server(answer) as url:
        return check(save(tmp_path, *records), "--url", url, *options)


def pools(run):
    return {
        (pool["known_by"], pool["executor"]): (pool["pooled"], pool["log10_evidence"])
        for pool in run.summary["executors"]
    }


def test_ledger_convicts_where_no_answer_does(tmp_path):
    assert check_scored(tmp_path, RECORDS[:1]).status == 0
    short = check_scored(tmp_path, RECORDS[:3])
    assert (short.status, short.summary["executors"][0]["state"]) == (3, "suspect")
    run = check_scored(tmp_path, RECORDS[:4])
    assert (run.status, run.summary["fraud"]) == (1, 0)
    (executor,) = run.summary["executors"]
    assert (executor["state"], executor["pool_is_fraud"]) == ("fraud", True)
    assert executor["peak_log10_evidence"] >= 6
    stricter = check_scored(tmp_path, RECORDS[:4], "--false-fraud-bound", "1e-7")
    assert stricter.status == 3


@pytest.mark.parametrize(
    ("evidence", "named_at"),
    [
        ([-20] * 100 + [5] * 4, 102),
        ([5] * 4 + [-20] * 100, 2),
        (([-20] * 9 + [5]) * 10 + [-20] * 4, 30),
    ],
    ids=["banked-before", "repaid-after", "one-in-ten"],
)
def test_honest_answers_buy_no_credit(tmp_path, evidence, named_at):
    run = check_scored(tmp_path, RECORDS, evidence=evidence)
    (executor,) = run.summary["executors"]
    assert (run.status, executor["pool_fraud_at"]) == (1, named_at)
    assert executor["log10_evidence"] == sum(evidence)


def test_executors_are_known_by_label_then_key_then_file(tmp_path):
    signed = {"signature": "s", "public_key": "k"}
    extras = [{"executor": "k", **signed}, {"executor": "k"}, signed, {}]
    records = [r | extra for r, extra in zip(RECORDS, extras, strict=False)]
    run = check_scored(tmp_path, records)
    assert pools(run) == {
        ("label", "k"): (2, 4),
        ("public_key", "k"): (1, 2),
        ("file", str(tmp_path / "pairs.jsonl")): (1, 2),
    }
    states = [executor["state"] for executor in run.summary["executors"]]
    assert states == ["suspect", "not_flagged", "not_flagged"]


def spellings(secret):
    key = ec.derive_private_key(secret, ec.SECP256K1()).public_key()
    short = key.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)
    long = key.public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
    return [
        base64.b64encode(short).decode(),
        short.hex(),
        short.hex().upper(),
        f"0x{short.hex()}",
        f" 0X{short.hex().title()}\n",
        long.hex(),
        base64.urlsafe_b64encode(long).decode().rstrip("="),
    ]


@pytest.mark.parametrize("field", ["public_key", "executor"])
def test_one_key_in_any_spelling_is_one_executor(tmp_path, field):
    ours, other = spellings(1), spellings(2)[0]
    records = [
        {**record, "signature": "s", "public_key": "k", field: key}
        for record, key in zip(RECORDS, [*ours, other], strict=False)
    ]
    repeat = {**records[0], field: ours[1]}
    run = check_scored(tmp_path, [*records, repeat])
    pooled = {e["executor"]: e["pooled"] for e in run.summary["executors"]}
    assert (run.status, pooled) == (1, {ours[0]: len(ours), other: 1})


def test_one_id_and_seed_count_once_for_each_executor(tmp_path):
    first = {**RECORDS[0], "executor": "a"}
    retried = {**made_up_record("id-0", length=3), "executor": "a"}
    records = [first, first, retried, first, {**first, "executor": "b"}]
    run = check_scored(tmp_path, records)
    assert pools(run) == {("label", "a"): (1, 2), ("label", "b"): (1, 2)}
    assert (run.status, run.summary["executors"][0]["repeated"]) == (0, 3)


def test_a_broken_first_try_does_not_keep_the_retry_out(tmp_path):
    def answer(body, request):
        broken = {"verdict": "inconclusive", "distance": None}
        return Reply(made_up_result(body, 2) | ({} if body["response"] else broken))

    path = save(tmp_path, {**RECORDS[0], "response": {}}, RECORDS[0])
    with stand_in_server(answer) as url:
        assert list(pools(check(path, "--url", url)).values()) == [(1, 2)]


@pytest.mark.parametrize("said", [{"counts": False}, {}])
def test_evidence_that_the_server_excused_is_not_pooled(tmp_path, said):
    excuse = {"verdict": "inconclusive", "reason": "setup_differs"}
    excuse["distance"] = {"log10_evidence": 50, **said}
    assert check_scored(tmp_path, RECORDS[:2], **excuse).status == 3


def test_unverifiable_executor_is_flagged_with_reasons_and_is_not_fraud(tmp_path):
    broken = [{**r, "response": {}} for r in RECORDS[:7]]
    cut = [{**r, "response": []} for r in RECORDS[7:9]]
    path = save(tmp_path, *broken, *cut, RECORDS[9])
    run = check(path)
    (executor,) = run.summary["executors"]
    assert (run.status, executor["state"]) == (3, "unverifiable")
    assert executor["unverifiable"] == {
        "count": 9,
        "out_of": 10,
        "reasons": {"malformed_response": 7, "incomplete_stream": 2},
        "first_flagged_at": 6,
    }
    assert (
        "9 of 10 answers unverifiable (7 malformed_response, 2 incomplete_stream)"
    ) in validate("check", path).out
    lenient = check(path, "--allowed-unverifiable", 0.5)
    assert lenient.summary["executors"][0]["state"] == "not_flagged"


def test_one_broken_answer_logged_many_times_flags_nobody(tmp_path):
    run = check(save(tmp_path, *[{**RECORDS[0], "response": {}}] * 30))
    assert run.summary["executors"][0]["state"] == "not_flagged"
