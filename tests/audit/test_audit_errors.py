# SPDX-License-Identifier: Apache-2.0
"""A provider's error against the reference, beside its peers' and over time."""

import asyncio
import time

import pytest

from tests.support.toy_models import ToyEngine, toy_request
from tests.support.watching import default_judge
from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.standing.error_history import ErrorHistory
from vllm_audit.store.database import Database
from vllm_audit.store.doubted_validators import ValidatorId
from vllm_audit.store.queue import Queue
from vllm_audit.store.standings import summaries
from vllm_audit.store.webhook_outbox import announce_changes
from vllm_verify.evidence.error_meter import HALF_LIFE_TOKENS, Estimate
from vllm_verify.wire.routes import Route


@pytest.fixture
def db(tmp_path):
    (own := Database(f"sqlite:///{tmp_path}/a.db")).migrate()
    yield own
    own.close()


def feed(db, name, engine, numbers, temperature=0.8):
    queue, judge = Queue(db), default_judge()
    for number in numbers:
        request = toy_request(number, model="m", max_tokens=256)
        if temperature is not None:
            request["temperature"] = temperature
        sample = AuditedAnswer(
            name, Route.CHAT, request, engine.answer(request), "vllm"
        )
        queue.put(f"{name} {number}", sample)
        result = asyncio.run(judge.validate(sample.body() | {"per_position": True}))
        queue.conclude(queue.claim(), result, ValidatorId("own"))
    announce_changes(db)
    return next(each for each in summaries(db, ()) if each.name == name).as_json()


@pytest.mark.parametrize("logprobs", [None, "forged"])
def test_a_provider_is_shown_beside_its_honest_peers(db, logprobs):
    feed(db, "one", ToyEngine(0.05, logprobs="own"), range(6))
    found = feed(db, "two", ToyEngine(0.1), range(6, 12))
    assert found["state"] == "ok"
    assert found["error_nats"]["low"] < 0.1 * 2**0.5 < found["error_nats"]["high"]

    found = feed(db, "acme", ToyEngine(0.6, logprobs=logprobs), range(12, 18))
    assert found["state"] == "suspect" and "4-bit weights do this" in found["why"]
    assert found["errors"][0]["peers_error_nats"]["estimate"] < 0.2
    for other in (each for each in summaries(db, ()) if each.name != "acme"):
        assert other.state == "ok" and other.peers_errors("m").keys() < {"one", "two"}


@pytest.mark.parametrize(("asked", "used"), [(None, 0.6), (0.7, 1), (1, 0.6)])
def test_another_temperature_is_no_error(db, asked, used):
    engine = ToyEngine(0.1, overrides={"temperature": used}, logprobs="own")
    found = feed(db, "acme", engine, range(12), asked)
    assert found["state"] == "unchecked"
    assert found["error_nats"]["low"] < 0.1 * 2**0.5 < found["error_nats"]["high"]


@pytest.mark.parametrize("asked", [0, 0.7, None])
def test_a_substitute_is_not_taken_for_another_temperature(db, asked):
    found = feed(db, "acme", ToyEngine(0.6, logprobs="forged"), range(4, 10), asked)
    assert found["state"] == "suspect" and "its error is" in found["why"]


def test_a_provider_that_changes_is_suspect(db):
    found = feed(db, "acme", ToyEngine(0.05, logprobs="own"), range(17))
    assert found["state"] == "ok" and len(found["errors"][0]["error_history"]) == 2
    found = feed(db, "acme", ToyEngine(0.6, logprobs="own"), range(17, 23))
    assert found["state"] == "suspect"
    assert found["error_nats"]["estimate"] == pytest.approx(0.85, rel=1 / 3)


def test_the_history_is_bounded_and_keeps_its_ends():
    errors, error = ErrorHistory(), Estimate(0.4, 0.3, 0.5)
    for hour in range(200):
        errors.add(error, HALF_LIFE_TOKENS, start := time.time() // 1e6 + 3600 * hour)
    times = [point.time for point in errors.history]
    assert len(times) == 48 and (times[0], times[-1]) == (start - 3600 * 199, start)
