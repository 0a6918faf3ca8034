# SPDX-License-Identifier: Apache-2.0
"""Processes are killed, and the validator and the database go down, under traffic."""

import random
import sqlite3
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest
import requests
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.audit.asking import post
from tests.support.auditor import EVERY_ANSWER, Auditor, eventually
from tests.support.postgres import Postgres
from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.store import schema
from vllm_audit.store.database import Database
from vllm_audit.store.doubted_validators import ValidatorId
from vllm_audit.store.queue import Queue
from vllm_audit.store.standings import summaries
from vllm_verify.result import ValidationResponse


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    """Its URL, and a context in which it is down."""

    @contextmanager
    def locked():
        with closing(sqlite3.connect(tmp_path / "a.db", timeout=60)) as connection:
            connection.execute("BEGIN EXCLUSIVE")
            yield

    @contextmanager
    def stopped():
        postgres.stop()
        try:
            yield
        finally:
            postgres.start()

    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path}/a.db", locked
        return
    with Postgres() as postgres:
        yield postgres.url, stopped


def test_the_migrations_give_the_schema_and_a_verdict_counts_once(database):
    with closing(Database(database[0])) as db:
        with db.reading() as tx:
            assert (
                compare_metadata(MigrationContext.configure(tx), schema.metadata) == []
            )
        queue, sample = Queue(db), AuditedAnswer("a", "completions", {}, "", "any")
        assert [queue.put("1", sample) for _ in range(2)] == [True, False]
        job = queue.claim()
        assert queue.claim() is None
        with ThreadPoolExecutor(4) as pool:
            list(
                pool.map(
                    queue.conclude,
                    [job] * 4,
                    [ValidationResponse(verdict="honest")] * 4,
                    [ValidatorId("v")] * 4,
                )
            )
        (summary,) = summaries(db, ())
        assert (summary.standing.checked, summary.pending) == (1, 0)


class Traffic:
    def __init__(self, gateways):
        self.delivered, self.during_outage = set(), []
        self.outages = 0  # Odd while the database is down.
        self.stop = threading.Event()
        self._gateways = gateways

    def send(self, seed):
        rng = random.Random(seed)
        while not self.stop.wait(0.05):
            text, stream, outages = uuid.uuid4().hex, rng.random() < 0.5, self.outages
            with suppress(requests.RequestException):
                reply = post(rng.choice(self._gateways), text, stream=stream)
                if outages % 2 or outages != self.outages:
                    self.during_outage.append(reply.status_code)
                elif reply.ok and (not stream or "[DONE]" in reply.text):
                    self.delivered.add(text)


@pytest.mark.parametrize(
    "database",
    ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)],
    indirect=True,
)
def test_nothing_delivered_is_lost_or_counted_twice(database, stand_in, tmp_path):
    url, outage = database
    count = 1 if url.startswith("sqlite") else 2
    shared = "--db", url, "--validator", stand_in.url
    serving = "serve", "--provider", f"acme={stand_in.url}/v1", *EVERY_ANSWER
    with ExitStack() as stack:
        gateways, workers = (
            [
                stack.enter_context(Auditor(tmp_path, *role, *shared))
                for _ in range(count)
            ]
            for role in (serving, ["work"])
        )
        traffic, rng = Traffic(gateways), random.Random(0)
        senders = [
            stack.enter_context(ThreadPoolExecutor(1)).submit(traffic.send, i)
            for i in range(4)
        ]
        stack.callback(traffic.stop.set)
        for step in range(8):
            time.sleep(rng.uniform(0.3, 1.2))
            stand_in.validator_is_up = step not in (2, 3)
            for victim in rng.choice(gateways), *rng.sample(workers, step % 2):
                victim.kill()
                victim.start()
            if step == 4:
                traffic.outages += 1
                with outage():
                    eventually(lambda: len(traffic.during_outage) > 12)
                time.sleep(1)
                traffic.outages += 1
        traffic.stop.set()
        for sender in senders:
            sender.result()
        found = eventually(
            lambda: not (p := gateways[0].provider("acme"))["pending"] and p
        )

    with closing(Database(url)) as db, db.reading() as tx:
        samples = map(
            AuditedAnswer.unpack, tx.scalars(sa.select(schema.contents.c.sample))
        )
        texts = [sample.request["messages"][0]["content"] for sample in samples]
        numbers = sorted(tx.scalars(sa.select(schema.answers.c.number)))
    assert set(traffic.during_outage) == {200}
    assert len(traffic.delivered) > 50 and traffic.delivered <= set(texts)
    assert len(texts) == len(set(texts)) == found["honest"] == found["answers"]
    assert numbers == list(range(1, len(texts) + 1))


def test_the_app_is_served_while_the_process_that_judges_stands_still(watch):
    auditor = watch()
    auditor.get("/").raise_for_status()
    _, second = auditor.processes()
    second.suspend()
    try:
        assert post(auditor).json()["choices"]
    finally:
        second.resume()
    assert auditor.checked("acme", 1)["honest"] == 1


@pytest.mark.parametrize("killed", [0, 1])
def test_neither_process_outlives_the_other(watch, killed):
    auditor = watch()
    auditor.processes()[killed].kill()
    auditor.process.communicate(timeout=60)  # Both hold its output open.
    assert auditor.process.returncode == (-9, 2)[killed]
