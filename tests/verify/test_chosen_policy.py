# SPDX-License-Identifier: Apache-2.0
"""A policy for one body, one record or one provider, on the light validator."""

import asyncio
import json
import sys

import aiohttp
import numpy as np
import pytest
import requests
import sqlalchemy as sa

from examples.local_servers import running
from tests.conftest import STORED_POLICY
from tests.support.gonka_fleet import Node, made_up_text
from vllm_audit.commands import main
from vllm_audit.standing.policy_history import PolicyHistory
from vllm_audit.store.database import Database
from vllm_audit.store.listing import AnswerFilters, find
from vllm_audit.store.schema import providers
from vllm_audit.store.standings import find_answer, summaries
from vllm_verify.client import Client
from vllm_verify.evidence.ledger import Ledger
from vllm_verify.policies.built_in import DEFAULT, PRODUCTION
from vllm_verify.result import ValidationResponse

NARROW = DEFAULT.model_copy(update={"name": "narrow"})
FIELDS = NARROW.model_dump(mode="json")
FORMAT_1 = json.loads(STORED_POLICY.read_text())


def pairs(node, count, seed):
    rng = np.random.default_rng(seed)
    made = (node.pair(made_up_text(rng, 400), rng) for _ in range(count))
    return [pair | {"sampler": "v1-cuda"} for pair in made]


@pytest.fixture(scope="module")
def noisy():
    """Honest under `production`, and fraud under `default`."""
    return pairs(Node(0.97), 4, seed=0)


@pytest.fixture(scope="module")
def sidecar():
    command = [sys.executable, "-m", "vllm_audit", "validator"]
    with running(command, {}, "/health") as started:
        yield started.url


def post(url, body):
    return requests.post(f"{url}/v1/chat/completions/validate", json=body, timeout=120)


def save(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


@pytest.mark.parametrize(
    ("policy", "verdict", "name"),
    [
        ("default", "fraud", "default"),
        (FIELDS, "fraud", "narrow"),
        (None, "honest", "production"),
    ],
)
def test_a_body_chooses_its_policy(sidecar, noisy, policy, verdict, name):
    result = post(sidecar, noisy[0] | {"policy": policy}).json()
    assert (result["verdict"], result["distance"]["policy"]) == (verdict, name)
    assert result.get("policy") == policy


def test_a_body_may_give_format_1(sidecar, noisy):
    result = post(sidecar, noisy[0] | {"policy": FORMAT_1}).json()
    assert (result["verdict"], result["distance"]["policy"]) == ("honest", "format-1")
    assert result["policy"]["format"] == 2


def test_the_executor_has_no_say(sidecar, noisy):
    wide = {"policy": "production"}
    parts = {name: noisy[0][name] | wide for name in ("request", "response")}
    result = post(sidecar, noisy[0] | parts | {"policy": "default"}).json()
    assert (result["verdict"], result["distance"]["policy"]) == ("fraud", "default")


def test_a_path_is_never_opened(sidecar, noisy, tmp_path):
    NARROW.save(path := tmp_path / "narrow.json")
    reply = post(sidecar, noisy[0] | {"policy": str(path)})
    assert reply.status_code == 400 and "cannot be a path" in reply.text


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ("", "must be `default`, `production` or the object"),
        (["default"], "must be `default`"),
        ({}, "`policy.name`: Field required"),
        (FIELDS | {"format": 3}, "`policy.format`: Input should be 1 or 2"),
        (FIELDS | {"noise": FIELDS["noise"] | {"nats": 0}}, "`policy.noise.nats`"),
        (FIELDS | {"false_fraud_bound": 0.5}, "`policy.false_fraud_bound`"),
        (FORMAT_1 | {"false_fraud_bound": 0.5}, "`policy.false_fraud_bound`"),
        (FIELDS | {"name": "\ud800"}, "cannot be read"),
        (FIELDS | {"bets": FIELDS["bets"] * 5}, "over the limit of 16 bets"),
        (dict.fromkeys(map(str, range(10**5))), "over the limit of 8192 bytes"),
    ],
)
def test_a_bad_policy_is_refused(sidecar, noisy, policy, words):
    reply = post(sidecar, noisy[0] | {"policy": policy})
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]


def test_the_client_sends_a_policy(sidecar, noisy):
    async def validate(url):
        async with aiohttp.ClientSession() as http:
            return await Client(http, url, {}).validate(noisy[0] | {"policy": NARROW})

    assert asyncio.run(validate(sidecar)).distance.policy == "narrow"


def test_check_prefers_its_option_to_a_records_policy(sidecar, noisy, tmp_path, capsys):
    path = save(tmp_path / "pairs", [noisy[0] | {"policy": "default"}])
    PRODUCTION.save(wide := tmp_path / "wide.json")
    assert main(["check", path, "--url", sidecar]) == 1
    assert "itself chose the policy for 1 answer" in capsys.readouterr().out
    for judge in ("--url", sidecar), ("--processes", "1"):
        assert main(["check", path, *judge, "--policy", str(wide)]) == 3
        out = capsys.readouterr().out
        assert "itself chose" not in out and "1 honest, 0 fraud, 0 inconclusive" in out


@pytest.fixture
def audit(sidecar, tmp_path):
    """Imports acme's records under a policy, and gives its summary."""
    db = Database(url := f"sqlite:///{tmp_path}/audit.db")

    def run(records, policy, *options):
        config = tmp_path / "audit.toml"
        line = f"policy = '{policy}'" if policy else ""
        config.write_text(f"[providers.acme]\nurl = 'http://127.0.0.1/v1'\n{line}")
        path = save(tmp_path / "acme.jsonl", records)
        where = "--config", str(config), "--db", url, "--validator", sidecar
        assert main(["import", path, *where, *options]) != 2
        return summaries(db, [])[0]

    run.db = db
    yield run
    db.close()


def test_a_wider_policy_does_not_lift_a_conviction(audit, noisy, tmp_path):
    NARROW.save(narrow := tmp_path / "narrow.json")
    found = audit([pair | {"policy": "production"} for pair in noisy[:2]], narrow)
    assert (found.state, found.as_json()["policy"]) == ("fraud", "narrow")
    assert audit(noisy[2:], "production").state == "fraud"


def test_a_wider_policy_sets_aside_evidence_that_has_not_convicted():
    ledger, policies, result = Ledger(), PolicyHistory(), ValidationResponse()
    policies.follow("default", result, ledger)
    ledger.add_evidence(4)
    assert ledger.state == "suspect"
    policies.follow("production", result, ledger)
    assert ledger.state == "not_flagged"
    assert ledger.distance.answers == 1, "What it has spent of its bound stays spent."


def test_a_narrower_policy_keeps_the_evidence(audit, noisy):
    assert (
        audit(pairs(Node(0.05, follows_seed=False), 2, seed=1), None).state == "fraud"
    )
    assert audit(pairs(Node(0.05), 1, seed=2), "default").state == "fraud"


def test_a_conviction_under_format_1_outlives_its_migration(audit):
    found = audit(pairs(Node(0.05, follows_seed=False), 2, seed=1), STORED_POLICY)
    assert found.state == "fraud"
    stored = found.standing.model_dump(mode="json")
    stored["terms"] = {"policy": FORMAT_1, "granted": 0}
    with audit.db.writing() as tx:
        tx.execute(sa.update(providers).values(standing=json.dumps(stored)))

    found = audit(pairs(Node(0.05), 1, seed=2), STORED_POLICY)
    assert (found.state, found.as_json()["policy"]) == ("fraud", "format-1")


def test_a_queued_answer_gets_the_policy_of_its_verdict(audit, noisy):
    assert audit(noisy[:1], "default", "--concurrency", "0").pending == 1
    assert audit(noisy[:1], "production").standing.verdicts["honest"] == 1
    (row,) = find(audit.db, AnswerFilters("acme", "honest"), 1).rows
    assert find_answer(audit.db, row.id).sample.body()["policy"] == "production"


def test_a_bad_policy_stops_the_auditor(tmp_path, capsys):
    config = tmp_path / "audit.toml"
    config.write_text("[providers.acme]\nurl = 'http://127.0.0.1/v1'\npolicy = 'none'")
    assert main(["work", "--config", str(config)]) == 2
    assert "`providers.acme.policy` is wrong" in capsys.readouterr().err
