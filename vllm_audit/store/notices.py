# SPDX-License-Identifier: Apache-2.0
"""Changes of state, from the transaction that made them until the webhook has them."""

import time

import sqlalchemy as sa

from vllm_audit.store.database import Database
from vllm_audit.store.schema import notices

RETRY_SECONDS = 15
_GIVE_UP_SECONDS = 24 * 3600


def claim_notice(db: Database) -> tuple[str, str] | None:
    """The id and body of the oldest. Later ones wait, so that they arrive in order."""
    now = time.time()
    oldest = (
        sa.select(notices).order_by(notices.c.created_at).limit(1).with_for_update()
    )
    with db.writing() as tx:
        tx.execute(
            notices.delete().where(notices.c.created_at < now - _GIVE_UP_SECONDS)
        )
        if (row := tx.execute(oldest).first()) is None or row.due_at > now:
            return None
        own = notices.update().where(notices.c.id == row.id)
        tx.execute(own.values(due_at=now + RETRY_SECONDS))
    return row.id, row.body


def finish_notice(db: Database, notice_id: str) -> None:
    with db.writing() as tx:
        tx.execute(notices.delete().where(notices.c.id == notice_id))
