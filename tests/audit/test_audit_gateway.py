# SPDX-License-Identifier: Apache-2.0
"""What the gateway asks for, and what it does with the verdicts."""

import sqlite3
import subprocess
import zlib
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.audit.asking import FRAUD, decoded, post
from tests.support.auditor import COMMAND, eventually
from tests.support.stand_ins import PROFILE


def direct(stand_in, **fields):
    return decoded(
        post(SimpleNamespace(url=stand_in.url, headers={}), name=".", **fields)
    )


@pytest.mark.parametrize(
    ("kind", "draw", "secret"),
    [
        ("fork", "contract", "inference_id"),
        ("stock", "vllm", "seed"),
        ("strict", "vllm", "seed"),
        ("strictest", "any", None),
    ],
)
def test_it_finds_the_draw_and_the_app_sees_no_difference(
    watch, stand_in, kind, draw, secret
):
    stand_in.kind, auditor = kind, watch()
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    for text in *["Learning"] * 7, "Settled":
        for fields in {}, {"stream": True}, usage:
            assert decoded(post(auditor, text, **fields)) == direct(stand_in, **fields)
    assert auditor.checked("acme", 24)["honest"] == 24
    settled = [body for body in stand_in.validated if "Settled" in str(body)]
    assert [body["draw"] for body in settled] == [draw] * 3
    if secret:
        assert len({body["request"][secret] for body in settled}) == 3
    stand_in.requests.clear()
    post(auditor)
    assert len(stand_in.requests) == 1


def test_what_the_app_sets_stays(watch, stand_in):
    auditor = watch()
    post(auditor)
    (choice,) = post(auditor, seed=5, return_token_ids=True).json()["choices"]
    assert choice["token_ids"] == [1]
    (choice,) = post(auditor, inference_id="mine").json()["choices"]
    assert "artifact" in choice and "token_ids" not in choice
    auditor.checked("acme", 3)
    draws = {b["request"].get("seed"): b["draw"] for b in stand_in.validated}
    assert (draws[5], draws[None]) == ("vllm", "contract")


def test_it_pins_a_profile_that_a_validator_has(watch, stand_in):
    auditor = watch()
    eventually(
        lambda: post(auditor) and stand_in.requests[-1].get("profile") == PROFILE
    )


def test_the_file_fixes_the_draw_the_pin_the_names_and_the_keys(
    watch, stand_in, tmp_path
):
    lines = (
        "[providers.acme]",
        'url = "http://replaced.invalid"',
        'api_key_env = "ACME_KEY"',
        f'draw = "vllm"\nprofile = "{PROFILE}"\nmodels = {{ m = "real/model" }}',
    )
    (tmp_path / "a.toml").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    env = {"ACME_KEY": "sk-provider", "VLLM_AUDIT_KEY": "sk-gateway"}
    auditor = watch("--config", "a.toml", env=env)
    assert post(auditor, "A private prompt").ok
    auditor.checked("acme", 1)
    (body,) = stand_in.validated
    assert (body["draw"], body["profile"], body["model"]) == (
        "vllm",
        PROFILE,
        "real/model",
    )
    assert stand_in.keys == ["Bearer sk-provider"]
    with sqlite3.connect(tmp_path / "vllm-audit.db") as db:
        (sample,) = db.execute("SELECT sample FROM contents").fetchone()
        stored = "".join(db.iterdump()) + zlib.decompress(sample).decode()
    assert "A private prompt" in stored and "sk-" not in stored

    auditor.headers = {"Authorization": "Bearer sk-provider"}
    assert post(auditor).status_code == 401
    assert {
        auditor.get(p).status_code for p in ("/", "/metrics", "/api/providers")
    } == {401}


def test_states_the_webhook_and_the_metrics(watch, stand_in):
    auditor = watch("--webhook", f"{stand_in.url}/hook")
    for count, (verdict, state) in enumerate(
        [
            *[({"evidence": -4}, "unchecked")] * 3,
            ({"evidence": -4}, "ok"),
            ({"evidence": 4.5}, "suspect"),
            (FRAUD | {"evidence": 9}, "fraud"),
        ],
        1,
    ):
        stand_in.verdict = verdict
        post(auditor)
        assert auditor.checked("acme", count)["state"] == state
    eventually(lambda: len(stand_in.notices) == 3)
    changes = [
        (n["provider"], n["previous_state"], n["state"]) for n in stand_in.notices
    ]
    assert changes == [
        ("acme", "unchecked", "ok"),
        ("acme", "ok", "suspect"),
        ("acme", "suspect", "fraud"),
    ]
    metrics = {
        (sample.name, *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(auditor.get("/metrics").text)
        for sample in family.samples
    }
    assert metrics["vllm_audit_state", "acme", "fraud"] == 1
    assert metrics["vllm_audit_verdicts_total", "acme", "honest"] == 5


def test_a_repeated_seed_is_no_new_evidence(watch, stand_in):
    stand_in.kind, stand_in.verdict, auditor = "stock", {"evidence": 1.5}, watch()
    for index in range(10):
        post(auditor, str(index), seed=1)
    found = auditor.checked("acme", 10)
    assert found["state"] == "unchecked" and 0 < found["log10_evidence"] <= 1.5


def test_it_samples_and_more_under_suspicion(watch, stand_in):
    auditor = watch("--sample-rate", "0.1")

    def share_picked(count):
        before = auditor.provider("acme")
        for _ in range(count):
            post(auditor)
        after = eventually(lambda: not (p := auditor.provider("acme"))["pending"] and p)
        return (after["honest"] - before["honest"]) / count

    # Until it is `ok`, every answer is checked.
    eventually(lambda: post(auditor) and auditor.provider("acme")["state"] == "ok")
    eventually(lambda: share_picked(10) < 1)
    assert 0 < share_picked(200) < 0.3
    stand_in.verdict = {"evidence": 9}
    eventually(lambda: post(auditor) and auditor.provider("acme")["state"] == "fraud")
    eventually(lambda: share_picked(10) >= 1)  # The gateway reads states in turns.
    assert share_picked(20) >= 1


def test_honest_texts_are_dropped_and_others_kept(watch, stand_in, tmp_path):
    auditor = watch()
    for count, stand_in.verdict in enumerate(({}, FRAUD), 1):  # noqa: B020
        post(auditor)
        auditor.checked("acme", count)
    watch("--keep-honest-hours", "0")
    query = "SELECT verdict FROM answers JOIN contents USING (id)"
    with sqlite3.connect(tmp_path / "vllm-audit.db") as db:
        eventually(lambda: db.execute(query).fetchall() == [("fraud",)])
    assert auditor.provider("acme")["honest"] == 1


def test_what_it_skips_is_counted(watch, stand_in):
    auditor = watch()
    assert post(auditor, use_beam_search=True).ok
    assert "seed" not in stand_in.requests[0]
    eventually(
        lambda: auditor.provider("acme")["skipped"] == {"not_one_sampled_answer": 1}
    )


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (("serve", "--host", "0.0.0.0"), "Set VLLM_AUDIT_KEY"),
        (("serve", "--provider", "acme=acme.example"), "must start with http"),
        (("serve", "--provider", "acme"), "NAME=URL"),
        (("serve", "--sample-rate", "2"), "`sample_rate`"),
        (("serve", "--db", "mysql://x"), "--db must be"),
        (("serve", "--config", "none.toml"), "Cannot read none.toml"),
        (("work",), "Name a validator"),
    ],
)
def test_a_wrong_call_names_its_cause(tmp_path, args, cause):
    done = subprocess.run(
        [*COMMAND, *args], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2 and cause in done.stderr
