# SPDX-License-Identifier: Apache-2.0
"""Answers that wait for a verdict. A worker leases one, so a crash only delays it."""

import time
import zlib
from typing import Any, NamedTuple

import sqlalchemy as sa

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.standing.validator_health import Waiting
from vllm_audit.store.backlog import model_key, read_backlog
from vllm_audit.store.database import Database, update_row
from vllm_audit.store.doubted_validators import ValidatorId
from vllm_audit.store.health import FailedTry, note_verdict
from vllm_audit.store.schema import REFUSED, answers, contents, search
from vllm_audit.store.search_index import listed_name
from vllm_audit.store.standings import ANSWERS, add_counts
from vllm_audit.store.verdicts import add_unjudged, add_verdict, locked_standing
from vllm_audit.store.webhook_outbox import announce
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import Reason

LEASE_SECONDS = 12


class Lease(NamedTuple):
    id: str
    attempts: int
    sample: AuditedAnswer


class Owner(NamedTuple):
    """One run of `import` or `probe`. It takes only the answers that it has put."""

    id: str
    keep_honest_seconds: float


class Queue:
    def __init__(self, db: Database, owner: Owner | None = None) -> None:
        self._db, self._owner = db, owner
        self.owner_id = owner.id if owner else None

    def put(
        self, answer_id: str, sample: AuditedAnswer, is_example: bool = False
    ) -> bool:
        """Whether the id is new. It is safe to repeat. An example was picked for what
        it shows, so its evidence is not added up."""
        now, packed = time.time(), sample.pack()
        row = {
            "id": answer_id,
            "provider": sample.provider,
            "created_at": sample.time or now,
            "due_at": now,
            "owner": self.owner_id,
            "model": model_key(sample),
            "model_name": listed_name(sample.request.get("model")),
            "size": len(packed),
            "is_unpooled": is_example or None,
        }
        with self._db.writing() as tx:
            if is_new := self._db.insert_new(tx, answers, row):
                tx.execute(contents.insert(), {"id": answer_id, "sample": packed})
                tx.execute(search.insert(), {n: row[n] for n in ("id", "created_at")})
                add_counts(self._db, tx, {(sample.provider, ANSWERS): 1})
            elif self._owner:  # An earlier run has left it waiting.
                afresh = {"due_at": now, "attempts": 0, "trouble": None}
                tx.execute(_waiting(answer_id).values(owner=self.owner_id, **afresh))
        return is_new

    def backlog(self) -> list[Waiting]:
        with self._db.reading() as tx:
            return read_backlog(tx, self.owner_id)

    def claim(self, takes_retries: bool = True) -> Lease | None:
        """Answers that have not failed go first, so that no bad one holds them up."""
        now = time.time()
        oldest = (
            sa.select(answers.c.id)
            .where(answers.c.due_at <= now)
            .order_by(answers.c.due_at)
            .limit(1)
            .with_for_update(skip_locked=True)
        )
        if self._owner:
            oldest = oldest.where(answers.c.owner == self.owner_id)
        with self._db.writing() as tx:
            answer_id = tx.scalar(oldest.where(answers.c.attempts == 0))
            if answer_id is None and takes_retries:
                answer_id = tx.scalar(oldest)
            if answer_id is None:
                return None
            taking = _waiting(answer_id).values(due_at=now + LEASE_SECONDS)
            attempts = tx.execute(taking.returning(answers.c.attempts)).scalar_one()
            query = sa.select(contents.c.sample).where(contents.c.id == answer_id)
            packed = tx.execute(query).scalar_one()
        return Lease(answer_id, attempts, AuditedAnswer.unpack(packed))

    def renew(self, lease: Lease) -> None:
        same_try = _waiting(lease.id).where(answers.c.attempts == lease.attempts)
        with self._db.writing() as tx:
            tx.execute(same_try.values(due_at=time.time() + LEASE_SECONDS))

    def postpone(self, lease: Lease, seconds: float, trouble: str) -> None:
        values = {"due_at": time.time() + seconds, "attempts": lease.attempts + 1}
        with self._db.writing() as tx:
            tx.execute(_waiting(lease.id).values(trouble=trouble, **values))

    def refuse(self, lease: Lease, refusal: FailedTry) -> None:
        """No validator takes its request. It leaves the queue, and is kept."""
        counter = lease.sample.provider, "validator_refused"
        with self._db.writing() as tx:
            locked_standing(self._db, tx, lease.sample.provider)
            if tx.execute(_waiting(lease.id).values(due_at=None)).rowcount:
                add_unjudged(self._db, tx, lease.sample.provider, 1)
                number = add_counts(self._db, tx, {counter: 1})[counter]
                row = {"verdict": REFUSED, "validator": refusal.address}
                result = ValidationResponse(detail=refusal.detail)
                self._keep(tx, lease, result, _pack(result), None, number=number, **row)

    def conclude(
        self, lease: Lease, result: ValidationResponse, judge: ValidatorId
    ) -> None:
        """One transaction, so an answer counts once, whoever else has checked it."""
        db, sample, packed = self._db, lease.sample, _pack(result)  # Before the lock.
        with db.writing() as tx:
            before = locked_standing(db, tx, sample.provider)
            leaving = _waiting(lease.id).values(due_at=None)
            if not (
                row := tx.execute(leaving.returning(answers.c.is_unpooled)).first()
            ):
                return
            standing, entry = add_verdict(
                db, tx, before, sample, result, judge, not row.is_unpooled, lease.id
            )
            self._keep(
                *(tx, lease, result, packed, entry.model_dump_json()),
                number=standing.last_number,
                verdict=result.verdict,
                reason=result.reason,
                log10_total=standing.ledger.distance.log10_total,
                validator=judge.address,
            )
            announce(tx, sample.provider, standing, before.state, self.owner_id)
            note_verdict(db, tx, *judge)

    def _keep(
        self,
        tx: sa.Connection,
        lease: Lease,
        result: ValidationResponse,
        packed: bytes,
        entry: str | None,
        **row: Any,
    ) -> None:
        content: dict[str, Any] = {"result": packed, "entry": entry}
        row |= {"trouble": None, "owner": None, "model": None, "size": None}
        # Nothing is held against an answer that a reference could not follow.
        if result.verdict != "honest" and result.reason is not Reason.NOT_COMPARED:
            row["size"] = answers.c.size + len(packed)
        else:
            content["honest_at"] = now = time.time()
            if self._owner:
                content["drop_at"] = now + self._owner.keep_honest_seconds
        tx.execute(answers.update().where(answers.c.id == lease.id).values(row))
        update_row(tx, contents, lease.id, **content)


def _pack(result: ValidationResponse) -> bytes:
    return zlib.compress(result.model_dump_json(exclude_unset=True).encode(), 1)


def _waiting(answer_id: str) -> sa.Update:
    is_waiting = answers.c.due_at.is_not(None)
    return answers.update().where(answers.c.id == answer_id, is_waiting)
