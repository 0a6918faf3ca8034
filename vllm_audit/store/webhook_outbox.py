# SPDX-License-Identifier: Apache-2.0
"""Changes of state, from the transaction that made them until the webhook has them."""

import json
import time
import uuid
from collections.abc import Collection

import sqlalchemy as sa

from vllm_audit.config.routers import split_standing
from vllm_audit.standing.provider import Standing
from vllm_audit.store.database import Database, update_row
from vllm_audit.store.doubted_validators import DoubtedValidators
from vllm_audit.store.schema import REFUSED, answers, notices, providers
from vllm_audit.store.standings import read_standings
from vllm_audit.store.verdicts import locked_standing

RETRY_SECONDS = 15
GIVE_UP_SECONDS = 24 * 3600


def announce(
    tx: sa.Connection, name: str, standing: Standing, before: str, owner: str | None
) -> None:
    """Make a notice if the state is not that of the last one, or else `before`."""
    state = DoubtedValidators(tx).summary(name, standing).state
    notified = tx.scalar(sa.select(providers.c.notified).filter_by(name=name))
    if state != notified:
        update_row(tx, providers, name, notified=state)
    if state == (previous := notified or before):
        return
    last = sa.select(answers.c.id).filter_by(provider=name, number=standing.last_number)
    notice_id, now = uuid.uuid4().hex, time.time()
    body = {
        "id": notice_id,
        "provider": name,
        "state": state,
        "previous_state": previous,
        "answer": tx.scalar(last.where(answers.c.verdict != REFUSED)),
        "time": now,
        **standing.verdicts,
    }
    row = {"id": notice_id, "created_at": now, "due_at": now, "body": json.dumps(body)}
    tx.execute(notices.insert(), row | {"owner": owner})


def announce_changes(
    db: Database, names: Collection[str] | None = None, owner: str | None = None
) -> None:
    """Time changes a state too, and so does a verdict on another provider."""
    with db.reading() as tx:
        doubts, standings = DoubtedValidators(tx), read_standings(tx)
        rows = tx.execute(sa.select(providers.c.name, providers.c.notified)).all()
    for row in rows:
        state = doubts.summary(row.name, standings[row.name]).state
        is_wanted = names is None or split_standing(row.name)[0] in names
        if state != row.notified and is_wanted:
            with db.writing() as tx:
                standing = locked_standing(db, tx, row.name)
                announce(tx, row.name, standing, standing.state, owner)


def claim_notice(db: Database, owner: str | None = None) -> tuple[str, str] | None:
    """The id and body of the oldest. Later ones wait, so that they arrive in order."""
    now = time.time()
    oldest = (
        sa.select(notices)
        .where(notices.c.created_at >= now - GIVE_UP_SECONDS)
        .where(notices.c.owner == owner if owner else sa.true())
        .order_by(notices.c.created_at)
        .limit(1)
        .with_for_update()
    )
    with db.writing() as tx:
        if (row := tx.execute(oldest).first()) is None or row.due_at > now:
            return None
        update_row(tx, notices, row.id, due_at=now + RETRY_SECONDS)
    return row.id, row.body


def finish_notice(db: Database, notice_id: str) -> None:
    with db.writing() as tx:
        tx.execute(notices.delete().where(notices.c.id == notice_id))
