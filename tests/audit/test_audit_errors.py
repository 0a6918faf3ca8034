# SPDX-License-Identifier: Apache-2.0
"""A provider's error against the reference, beside its peers' and over time."""

import asyncio
import time

import numpy as np
import pytest

from tests.support.toy_models import ToyEngine, ToyReference, toy_request
from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.standing.error_history import HALF_LIFE_TOKENS, ErrorHistory
from vllm_audit.store.database import Database
from vllm_audit.store.doubted_validators import ValidatorId
from vllm_audit.store.queue import Queue
from vllm_audit.store.standings import summaries
from vllm_audit.store.webhook_outbox import announce_changes
from vllm_verify.evidence.error_size import GRID
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.wire.routes import Route


@pytest.fixture
def db(tmp_path):
    (own := Database(f"sqlite:///{tmp_path}/a.db")).migrate()
    yield own
    own.close()


def feed(db, name, engine, numbers, temperature=0.8):
    queue, judge = Queue(db), Judge(ToyReference(), PRODUCTION)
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
def test_a_provider_far_from_its_peers_is_suspect(db, logprobs):
    feed(db, "one", ToyEngine(0.2, logprobs="own"), range(4))
    found = feed(db, "two", ToyEngine(0.25), range(4, 8))
    assert found["state"] == "ok"
    assert found["error_nats"]["low"] < 0.25 * 2**0.5 < found["error_nats"]["high"]

    found = feed(db, "acme", ToyEngine(0.6, logprobs=logprobs), range(8, 14))
    assert found["state"] == "suspect" and "the other providers have" in found["why"]
    assert [each.state for each in summaries(db, ()) if each.name != "acme"] == [
        "ok"
    ] * 2


@pytest.mark.parametrize(("asked", "used"), [(0, 1), (None, 0.6), (0.7, 1), (1, 0.6)])
def test_another_temperature_is_no_error(db, asked, used):
    feed(db, "one", ToyEngine(0.2, logprobs="own"), range(4))
    engine = ToyEngine(0.2, overrides={"temperature": used}, logprobs="own")
    found = feed(db, "acme", engine, range(4, 10), asked)
    assert found["state"] == "ok"
    assert found["error_nats"]["low"] < 0.2 * 2**0.5 < found["error_nats"]["high"]


@pytest.mark.parametrize("asked", [0, 0.7, None])
def test_a_substitute_is_not_taken_for_another_temperature(db, asked):
    feed(db, "one", ToyEngine(0.2, logprobs="own"), range(4))
    found = feed(db, "acme", ToyEngine(0.6, logprobs="forged"), range(4, 10), asked)
    assert found["state"] == "suspect" and "the other providers have" in found["why"]


def test_a_provider_that_changes_is_suspect(db):
    found = feed(db, "acme", ToyEngine(0.2, logprobs="own"), range(17))
    assert found["state"] == "ok" and len(found["errors"][0]["error_history"]) == 2
    found = feed(db, "acme", ToyEngine(0.6, logprobs="own"), range(17, 23))
    assert found["state"] == "suspect" and "it used to be 0." in found["why"]


def test_the_history_is_bounded_and_keeps_its_ends():
    errors, peak = ErrorHistory(), {"draws": -100 * np.log(GRID / 0.4) ** 2}
    for hour in range(200):
        errors.add(peak, HALF_LIFE_TOKENS, start := time.time() // 1e6 + 3600 * hour)
    times = [point.time for point in errors.history]
    assert len(times) == 48 and (times[0], times[-1]) == (start - 3600 * 199, start)
    assert errors.oddity is None and errors.current.estimate == pytest.approx(0.4, 0.02)
