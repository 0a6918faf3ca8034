# SPDX-License-Identifier: Apache-2.0
"""Answers that wait for a verdict. A worker leases one, so a crash only delays it."""

import math
import time
import zlib
from typing import Any, NamedTuple

import sqlalchemy as sa

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.standing.validator_health import Waiting
from vllm_audit.store.backlog import read_backlog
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
# Nothing is held against an answer for these.
_HARMLESS = Reason.NOT_COMPARED, Reason.NOT_SAMPLED

# To build a statement takes longer than to run it. An update sets its other parameters.
_ID = sa.bindparam("answer", type_=sa.Text)
_UPDATE_WAITING = answers.update().where(
    answers.c.id == _ID, answers.c.due_at.is_not(None)
)
_TAKE = _UPDATE_WAITING.returning(
    answers.c.attempts, answers.c.size, answers.c.is_unpooled
)
_READ_SAMPLE = sa.select(contents.c.sample).where(contents.c.id == _ID)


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
        own = answers.c.due_at >= 0, answers.c.owner == owner.id if owner else sa.true()
        soonest = sa.select(answers.c.due_at).where(*own).order_by(answers.c.due_at)
        self._soonest = soonest.limit(1)
        self._next_due = db.cached(self._read_next_due)
        self._oldest = (
            self._soonest.with_only_columns(answers.c.id)
            .where(answers.c.due_at <= sa.bindparam("now"))
            .with_for_update(skip_locked=True)
        )
        self._oldest_untried = self._oldest.where(answers.c.attempts == 0)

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
                own = {"answer": answer_id, "owner": self.owner_id}
                tx.execute(_UPDATE_WAITING, own | afresh)
        return is_new

    def backlog(self) -> list[Waiting]:
        with self._db.reading() as tx:
            return read_backlog(tx, self.owner_id)

    def claim(self, takes_retries: bool = True) -> Lease | None:
        """Answers that have not failed go first, so that no bad one holds them up."""
        if self._next_due() > (now := time.time()):
            return None
        with self._db.writing() as tx:
            answer_id = tx.scalar(self._oldest_untried, {"now": now})
            if answer_id is None and takes_retries:
                answer_id = tx.scalar(self._oldest, {"now": now})
            if answer_id is None:
                return None
            own = {"answer": answer_id}
            row = tx.execute(_TAKE, own | {"due_at": now + LEASE_SECONDS}).one()
            packed = tx.execute(_READ_SAMPLE, own).scalar_one()
        return Lease(answer_id, row.attempts, AuditedAnswer.unpack(packed))

    def _read_next_due(self) -> float:
        with self._db.reading() as tx:
            return tx.scalar(self._soonest) or math.inf

    def renew(self, lease: Lease) -> None:
        same_try = _UPDATE_WAITING.where(answers.c.attempts == lease.attempts)
        values = {"answer": lease.id, "due_at": time.time() + LEASE_SECONDS}
        with self._db.writing() as tx:
            tx.execute(same_try, values)

    def postpone(self, lease: Lease, seconds: float, trouble: str) -> None:
        own = {"answer": lease.id, "trouble": trouble, "attempts": lease.attempts + 1}
        with self._db.writing() as tx:
            tx.execute(_UPDATE_WAITING, own | {"due_at": time.time() + seconds})

    def leave_out(self, lease: Lease) -> None:
        """It is counted, and is otherwise like an answer that was never picked."""
        waiting = answers.c.id == lease.id, answers.c.due_at.is_not(None)
        with self._db.writing() as tx:
            if tx.execute(answers.delete().where(*waiting)).rowcount:
                add_counts(self._db, tx, {(lease.sample.provider, "over_budget"): 1})
                # Retention deletes it, and clears SQLite's log of it.
                update_row(tx, contents, lease.id, drop_at=0)

    def refuse(self, lease: Lease, refusal: FailedTry, cause: str) -> None:
        """No validator will judge it. It leaves the queue, and is kept."""
        db, name = self._db, lease.sample.provider
        packed = _pack(ValidationResponse(detail=refusal.detail))
        with db.writing() as tx:
            locked_standing(db, tx, name)
            if not (row := _take_out(tx, lease)):
                return
            add_unjudged(db, tx, name, 1)
            number = add_counts(db, tx, {(name, cause): 1})[name, cause]
            own = {"number": number, "verdict": REFUSED, "validator": refusal.address}
            self._keep(tx, lease, packed, None, row.size or 0, **own)

    def conclude(
        self, lease: Lease, result: ValidationResponse, judge: ValidatorId
    ) -> None:
        """One transaction, so an answer counts once, whoever else has checked it."""
        db, sample, packed = self._db, lease.sample, _pack(result)  # Before the lock.
        is_harmless = result.verdict == "honest" or result.reason in _HARMLESS
        with db.writing() as tx:
            before = locked_standing(db, tx, sample.provider)
            if not (row := _take_out(tx, lease)):
                return
            standing, entry = add_verdict(
                db, tx, before, sample, result, judge, not row.is_unpooled, lease.id
            )
            self._keep(
                *(tx, lease, packed, entry.model_dump_json()),
                size=None if is_harmless else row.size or 0,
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
        packed: bytes,
        entry: str | None,
        size: int | None,
        **row: Any,
    ) -> None:
        """`size` is that of its sample, if it is to be kept as evidence."""
        content: dict[str, Any] = {"result": packed, "entry": entry}
        row |= {"trouble": None, "owner": None, "size": None}
        if size is not None:
            row["size"] = size + len(packed)
        else:
            content["honest_at"] = now = time.time()
            if self._owner:
                content["drop_at"] = now + self._owner.keep_honest_seconds
        update_row(tx, answers, lease.id, **row)
        update_row(tx, contents, lease.id, **content)


def _pack(result: ValidationResponse) -> bytes:
    return zlib.compress(result.model_dump_json(exclude_unset=True).encode(), 1)


def _take_out(tx: sa.Connection, lease: Lease) -> sa.Row | None:
    """None if another worker has been first."""
    return tx.execute(_TAKE, {"answer": lease.id, "due_at": None}).first()
