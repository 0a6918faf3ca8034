# SPDX-License-Identifier: Apache-2.0
"""Answers that wait for a verdict. A worker leases one, so a crash only delays it."""

import hashlib
import json
import time
import uuid
import zlib
from typing import NamedTuple

import sqlalchemy as sa

from vllm_audit.sample import Sample
from vllm_audit.standing import Standing
from vllm_audit.store.database import Database
from vllm_audit.store.schema import answers, contents, notices, providers, seen
from vllm_audit.store.standings import add_counts
from vllm_verify.result import ValidationResponse

LEASE_SECONDS = 12


class Job(NamedTuple):
    id: str
    attempts: int
    sample: Sample


class Queue:
    def __init__(self, db: Database) -> None:
        self._db = db

    def put(self, answer_id: str, provider: str, packed: bytes) -> bool:
        """Whether the id is new. It is safe to repeat."""
        now = time.time()
        row = {"id": answer_id, "provider": provider, "created_at": now, "due_at": now}
        with self._db.writing() as tx:
            if is_new := self._insert(tx, answers, row):
                tx.execute(contents.insert(), {"id": answer_id, "sample": packed})
        return is_new

    def claim(self) -> Job | None:
        now = time.time()
        oldest = (
            sa.select(answers.c.id)
            .where(answers.c.due_at <= now)
            .order_by(answers.c.due_at)
            .limit(1)
            .with_for_update(skip_locked=True)
        )
        with self._db.writing() as tx:
            if (answer_id := tx.scalar(oldest)) is None:
                return None
            lease = _waiting(answer_id).values(due_at=now + LEASE_SECONDS)
            attempts = tx.execute(lease.returning(answers.c.attempts)).scalar_one()
            query = sa.select(contents.c.sample).where(contents.c.id == answer_id)
            packed = tx.execute(query).scalar_one()
        return Job(answer_id, attempts, Sample.unpack(packed))

    def postpone(self, job: Job, seconds: float, has_failed: bool = False) -> None:
        values = {
            "due_at": time.time() + seconds,
            "attempts": job.attempts + has_failed,
        }
        with self._db.writing() as tx:
            tx.execute(_waiting(job.id).values(values))

    def skip(self, job: Job, cause: str) -> None:
        with self._db.writing() as tx:
            if tx.execute(answers.delete().where(*_is_waiting(job.id))).rowcount:
                tx.execute(contents.delete().where(contents.c.id == job.id))
                add_counts(self._db, tx, {(job.sample.provider, cause): 1})

    def conclude(self, job: Job, result: ValidationResponse) -> None:
        """One transaction, so an answer counts once, whoever else has checked it."""
        sample, name = job.sample, job.sample.provider
        own = providers.c.name == name
        packed = zlib.compress(result.model_dump_json(exclude_unset=True).encode(), 1)
        with self._db.writing() as tx:
            self._insert(tx, providers, {"name": name, "standing": "{}"})
            query = sa.select(providers.c.standing).where(own).with_for_update()
            standing = Standing.model_validate_json(tx.execute(query).scalar_one())
            if not tx.execute(_waiting(job.id).values(due_at=None)).rowcount:
                return
            before = standing.state
            self._add(tx, standing, sample, result)
            tx.execute(
                providers.update()
                .where(own)
                .values(standing=standing.model_dump_json())
            )
            tx.execute(
                answers.update()
                .where(answers.c.id == job.id)
                .values(
                    number=standing.checked,
                    verdict=result.verdict,
                    reason=result.reason,
                    log10_total=standing.ledger.distance.log10_total,
                )
            )
            honest_at = time.time() if result.verdict == "honest" else None
            content = contents.update().where(contents.c.id == job.id)
            tx.execute(content.values(result=packed, honest_at=honest_at))
            if standing.state != before:
                _notify(tx, job, before, standing)

    def forget_honest(self, older_than: float) -> None:
        with self._db.writing() as tx:
            tx.execute(contents.delete().where(contents.c.honest_at < older_than))

    def _add(
        self,
        tx: sa.Connection,
        standing: Standing,
        sample: Sample,
        result: ValidationResponse,
    ) -> None:
        def is_new(key: bytes) -> bool:
            own = hashlib.sha256(key + f" {sample.provider}".encode()).digest()[:16]
            return self._insert(tx, seen, {"key": own})

        standing.add(sample, result, is_new)

    def _insert(self, tx: sa.Connection, table: sa.Table, row: dict) -> bool:
        statement = self._db.insert(table).values(row).on_conflict_do_nothing()
        return tx.execute(statement.returning(*table.primary_key)).first() is not None


def _is_waiting(answer_id: str) -> tuple[sa.ColumnElement[bool], ...]:
    return answers.c.id == answer_id, answers.c.due_at.is_not(None)


def _waiting(answer_id: str) -> sa.Update:
    return answers.update().where(*_is_waiting(answer_id))


def _notify(tx: sa.Connection, job: Job, before: str, standing: Standing) -> None:
    notice_id, now = uuid.uuid4().hex, time.time()
    body = {
        "id": notice_id,
        "provider": job.sample.provider,
        "state": standing.state,
        "previous_state": before,
        "answer": job.id,
        "time": now,
        **standing.verdicts,
    }
    row = {"id": notice_id, "created_at": now, "due_at": now, "body": json.dumps(body)}
    tx.execute(notices.insert(), row)
