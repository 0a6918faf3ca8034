# SPDX-License-Identifier: Apache-2.0
"""What a release stored still opens, and says what it said then.

These samples of c939923 and 6df788a have their tests elsewhere:

- the databases and the config: tests/audit/test_audit_stored.py
- the digests: tests/v1/validation/test_stored_digests.py
"""

import json
import re
import shutil

import pytest

from tests.audit.asking import FRAUD, post
from tests.release.stored import SAMPLES, audit, listed, read_lines, serve_a_copy
from tests.support.auditor import Auditor, eventually
from tests.support.stand_ins import standing_in
from tests.v1.validation.cli_runner import FIXTURES, check
from vllm_verify.evidence.betting import judge
from vllm_verify.policies.built_in import load_policy
from vllm_verify.result import ValidationResponse

SHOWN = json.loads((SAMPLES / "providers.json").read_text())
PROVIDERS = {provider["name"]: provider for provider in SHOWN["providers"]}
VERDICTS = "honest", "fraud", "inconclusive"
# Sentences for people may be reworded.
PROSE = {"why", "next_step", "detail", "notes", "limits"}
# Of an `ok` provider, these rest on recent tokens, and lapse as the sample grows old.
AGING = {"state", "tokens_needed", "sampler"}
# These are measured again, by rules that the release did not have.
MEASURED = {"error_nats", "peers_error_nats", "tokens_needed", "token_sources"}


def assert_kept(now, then, place=""):
    """Each field that the release gave has its value. New ones may be added."""
    if isinstance(then, dict) and then:
        for key in then.keys() - PROSE - MEASURED:
            assert_kept(now[key], then[key], f"{place}/{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), place
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_kept(*pair, f"{place}/{index}")
    else:
        assert now == (pytest.approx(then) if isinstance(then, float) else then), place


@pytest.fixture
def stand_in():
    with standing_in() as started:
        yield started


@pytest.fixture
def reopen(tmp_path, stand_in):
    """Starts an auditor on the stored database, with its providers at the stand-in."""
    url = f'url = "{stand_in.url}/v1"'
    config = "".join(f"[providers.{name}]\n{url}\n" for name in ("steady", "bargain"))
    config += f'fallback = "steady"\n[providers.pardoned]\n{url}\n'
    (tmp_path / "a.toml").write_text(config)
    return lambda *options: serve_a_copy(tmp_path, "--config", "a.toml", *options)


def test_the_database_shows_all_that_it_held(reopen):
    with reopen() as auditor:
        for name, then in PROVIDERS.items():
            aging = AGING if then["state"] == "ok" else set()
            kept = {key: then[key] for key in then.keys() - aging}
            assert_kept(auditor.provider(name), kept, name)
            assert auditor.get(f"/providers/{name}").ok
            waiting = listed(auditor, f"provider={name}&verdict=waiting")
            assert len(waiting) == then["pending"]
            for verdict in VERDICTS:
                count = sum(ledger[verdict] for ledger in (then, *then["history"]))
                answers = listed(auditor, f"provider={name}&verdict={verdict}")
                assert len(answers) == count, (name, verdict)
        assert auditor.provider("steady")["state"] in ("ok", "unchecked")
        assert len(listed(auditor, "q=tides")) == 1
        answers = listed(auditor)
        assert len(answers) == sum(then["answers"] for then in PROVIDERS.values())
        for answer in answers:
            assert auditor.get(f"/answers/{answer}").ok
            saved = auditor.get(f"/answers/{answer}.json").json()
            assert saved["request"]["messages"][0]["content"].startswith("Tell me")
            assert "token_ids" in str(saved["response"])


def test_its_waiting_answers_get_verdicts_and_its_conviction_holds(reopen, stand_in):
    with reopen("--validator", stand_in.url) as auditor:
        for name, then in PROVIDERS.items():
            found = auditor.checked(name, sum(then[n] for n in (*VERDICTS, "pending")))
            assert found["honest"] == then["honest"] + then["pending"]
            assert_kept(found["history"], then["history"])
        assert len(stand_in.validated) == 3
        assert auditor.provider("bargain")["state"] == "fraud"
        reply = post(auditor, name="bargain")
        assert reply.headers["X-Vllm-Audit-Provider"] == "steady"


@pytest.mark.parametrize(
    ("name", "ledger"), [("bargain", ()), ("pardoned", ("--ledger", "1"))]
)
def test_its_convictions_can_still_be_exported(tmp_path, name, ledger):
    shutil.copy(SAMPLES / "audit.db", tmp_path / "vllm-audit.db")
    audit("export", "--provider", name, *ledger, "--output", "case.zip", cwd=tmp_path)
    status, (found,) = audit("check", "case.zip", "--json", cwd=tmp_path)
    assert (status, found["repeats_fraud"], found["resembles"]) == (1, True, "small")
    assert found["dismissed"] == bool(ledger)


def test_the_bundle_repeats_its_finding():
    status, printed = audit("check", "case.zip", "--json")
    assert status == 1
    assert_kept(printed, read_lines("case.check.json"))


def test_records_with_a_reference_and_a_suspect_keep_their_results():
    options = "--trusted", "steady", "--processes", "1", "--json"
    status, printed = audit("check", "records.jsonl", *options)
    assert status == 1
    assert_kept(printed, read_lines("records.check.jsonl"))


def test_the_config_with_every_key(stand_in, tmp_path):
    text = (SAMPLES / "every-key.toml").read_text()
    (tmp_path / "a.toml").write_text(
        text.replace("http://127.0.0.1:8000", stand_in.url)
    )
    stand_in.verdict = FRAUD | {"reason": "replay_mismatch", "policy": "default"}
    keys = {name: name.lower() for name in re.findall(r"\w+_KEY", text)}
    with Auditor(tmp_path, "serve", "--config", "a.toml", env=keys) as auditor:
        post(auditor, model="acme-small")
        found = auditor.checked("acme", 1)
        assert (found["state"], found["policy"]) == ("fraud", "default")
        assert (found["sent_to"], found["block"]) == ("backup", True)
        assert eventually(lambda: stand_in.notices, 30)[0]["provider"] == "acme"
        references = auditor.get("/api/providers").json()["references"]
    assert 2_000_000 in [reference["daily_budget"] for reference in references]
    assert (stand_in.keys, stand_in.requests[0]["logprobs"]) == (
        ["Bearer acme_key"],
        True,
    )
    asked = {"model": "org/small", "draw": "vllm", "sampler": "v2", "policy": "default"}
    assert_kept(stand_in.validated[0], asked)
    assert (tmp_path / "audit.db").exists()


DIGESTS = {
    "1.0.0": "095c5dbf73c6de177379382624fefe91a1bcdd44b98c89ba7919e79d3f59192e",
    "1.1.0": "122b5583c98950406cce356898cf6142ddd056325626cc27c4d4c79595e28f81",
    "greedy": "9d515e5ae3808805797b2216e5733a6db65d98f57595afd271fae2b3780f41bd",
    "stream": "cdf17b5bb1afb43044e17a20fead38e79cd4c746c8b1e3e5d6d136bdef35aa47",
}


@pytest.mark.parametrize("name", DIGESTS)
def test_an_artifact_keeps_its_verdict_and_digest(name):
    run = check(FIXTURES / f"artifact-{name}.json")
    result = run.objects[0]
    expected = 0, "honest", None, None, 12
    if name == "greedy":
        expected = 3, "inconclusive", "greedy_needs_distance", "validator", 0
    status, verdict, reason, fault, replayed = expected
    assert (run.status, result["digest"]) == (status, DIGESTS[name])
    assert_kept(result, {"verdict": verdict, "reason": reason, "fault": fault})
    counts = {"fraud_position": -1, "n_honest": replayed, "n_inconclusive": 0}
    assert_kept(result["replay"], {"verdict": verdict, **counts})


def judged_under(policy):
    """A real honest answer, and a real fraud."""
    lines = (FIXTURES / "scores.jsonl").read_text().splitlines()
    results = map(ValidationResponse.model_validate_json, lines)
    return [judge(result.distance.positions, policy) for result in results]


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_policy_keeps_its_name_bound_and_verdicts(name):
    path = FIXTURES / f"policy/{name}.json"
    stored, policy = json.loads(path.read_text()), load_policy(str(path))
    assert policy.name == stored["name"]
    assert policy.false_fraud_bound == stored["false_fraud_bound"]
    assert [each.verdict for each in judged_under(policy)] == ["honest", "fraud"]


def test_a_format_2_policy_keeps_its_evidence():
    """Format 1 opens as format 2, whose bets give other figures."""
    judged = judged_under(load_policy(str(FIXTURES / "policy/format-2.json")))
    evidence = [each.log10_evidence for each in judged]
    assert evidence == pytest.approx([-0.706058, 13.476632], abs=1e-6)


def test_a_baseline_of_format_1_judges_as_it_did():
    own = "--baseline=format-1.json.gz", "--model=HuggingFaceTB/SmolLM2-360M-Instruct"
    folder = SAMPLES.with_name("baseline")
    _, (*_, summary) = audit("check", "answers.jsonl.gz", *own, "--json", cwd=folder)
    states = {each["executor"]: each["state"] for each in summary["executors"]}
    assert states == {"acme": "ok", "bargain": "suspect"}
