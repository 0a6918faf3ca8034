# SPDX-License-Identifier: Apache-2.0
"""`vllm validate calibrate` fits on one part and counts false alarms on the other."""

import pytest

from tests.support.saved_answers import (
    Reply,
    made_up_record,
    made_up_result,
    stand_in_server,
)
from tests.v1.validation.cli_runner import save, validate
from vllm.v1.sample.deterministic_utils import derive_chain_bound_seed
from vllm_verify.policies.built_in import load_policy

IDS = sorted(
    (f"id-{n}" for n in range(20)), key=lambda i: derive_chain_bound_seed(7, i)
)
RECORDS = [made_up_record(inference_id, length=64, listed=1) for inference_id in IDS]
NOISE = 0.002


def quiet(body, request):
    return Reply(made_up_result(body, score=NOISE))


def calibrate(tmp_path, answer, records, *options):
    output = tmp_path / "fleet.json"
    with stand_in_server(answer) as url:
        path = save(tmp_path, *records)
        run = validate("calibrate", path, "--url", url, "--output", output, *options)
    return run, load_policy(str(output)) if output.exists() else None


def test_writes_the_noise_that_it_finds(tmp_path):
    options = "--margin", 2, "--false-fraud-bound", 1e-9, "--name", "mine"
    run, policy = calibrate(tmp_path, quiet, RECORDS, *options)
    assert run.status == 0
    assert (policy.format, policy.name, policy.false_fraud_bound) == (2, "mine", 1e-9)
    assert policy.noise.rms == pytest.approx(2 * NOISE, rel=0.25)
    assert "Honest error in the gap between two logits: 0.002" in run.out
    assert "will convict a swapped model" in run.out
    assert "False alarms on 6 held-out answers: 0 fraud, 0 inconclusive" in run.out


def test_ten_answers_are_enough(tmp_path):
    short = [made_up_record(f"short-{n}", length=31, listed=1) for n in range(4)]
    run, policy = calibrate(tmp_path, quiet, RECORDS[:10] + short, "--json")
    assert (run.status, run.summary["fitted"]) == (0, 7)
    assert run.summary["held_out"]["honest"] == 3 + 4
    assert policy == calibrate(tmp_path, quiet, RECORDS)[1]


def test_a_policy_that_catches_nothing_is_no_success(tmp_path):
    def loud(body, request):
        return Reply(made_up_result(body, score=3))

    run, _ = calibrate(tmp_path, loud, RECORDS)
    assert run.status == 3
    assert "Do not use this policy:\n  It does not catch a swapped model." in run.out
    assert "Serve with" not in run.out


def test_nodes_may_answer_the_same_requests(tmp_path):
    records = [record | {"executor": name} for name in "abc" for record in RECORDS[:5]]
    run, _ = calibrate(tmp_path, quiet, records, "--json")
    assert [each["answers"] for each in run.summary["executors"]] == [5, 5, 5]
    assert run.summary["fitted"] == 9, "No seed is both fitted and held out."


@pytest.mark.parametrize("order", [1, -1])
def test_held_out_answers_are_judged_but_not_fitted(tmp_path, order):
    def two_noisy(body, request):
        is_noisy = body["request"]["inference_id"] in IDS[:2]
        return Reply(made_up_result(body, score=0.2 if is_noisy else NOISE))

    run, policy = calibrate(tmp_path, two_noisy, RECORDS[::order], "--json")
    assert policy == calibrate(tmp_path, quiet, RECORDS)[1]
    alarms = run.summary["held_out"]["false_alarms"]
    assert [alarm["line"] for alarm in alarms] == list(range(1, 21))[::order][:2]
    assert (run.status, run.summary["held_out"]["fraud"]) == (1, 2)


def test_repeats_and_unscored_answers_are_left_out(tmp_path):
    def answer(body, request):
        if body["request"]["inference_id"] == "unscored":
            return Reply({"object": "validation", "verdict": "fraud"})
        return quiet(body, request)

    records = [*RECORDS, RECORDS[0], made_up_record("unscored"), {}]
    run, _ = calibrate(tmp_path, answer, records, "--json")
    assert [run.summary[key] for key in ("fitted", "repeated", "skipped")] == [14, 1, 2]
    assert ":22: unscored: fraud" in run.err


@pytest.mark.parametrize(
    ("answer", "count", "options", "cause"),
    [
        (quiet, 9, [], "needs 10 answers of at least 32 tokens, and has 9"),
        (quiet, 10, ["--held-out", 0.6], "needs 5 answers to fit, and has 4"),
        (quiet, 20, ["--margin", 1e5], "over 10 nats"),
        (quiet, 20, ["--cheat", "none.jsonl"], "none.jsonl does not exist"),
        (quiet, 20, ["--cheat", __file__], "has no usable answer"),
        (lambda *_: Reply({}, 401), 20, [], "refuses the API key"),
        (quiet, 20, ["--margin", 0.5], "--margin must be at least 1"),
        (quiet, 20, ["--false-fraud-bound", 0.5], "--false-fraud-bound: "),
        (quiet, 20, ["--output", "pairs.jsonl"], "one of the inputs"),
    ],
)
def test_no_policy_is_written(tmp_path, monkeypatch, answer, count, options, cause):
    monkeypatch.chdir(tmp_path)
    run, policy = calibrate(tmp_path, answer, RECORDS[:count], *options)
    assert (run.status, policy) == (2, None)
    assert cause in run.err
