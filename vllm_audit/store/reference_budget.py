# SPDX-License-Identifier: Apache-2.0
"""The tokens that each reference has been sent, by the day in UTC."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from vllm_audit.config.settings import ReferenceSettings
from vllm_audit.store.database import Database
from vllm_audit.store.schema import spending


def _today() -> str:
    return datetime.now(UTC).date().isoformat()


def add_tokens(db: Database, reference: str, tokens: int) -> int:
    """Return today's sum, which every worker of the database adds to."""
    row = {"reference": reference, "day": _today(), "tokens": tokens}
    upsert = db.upsert(spending, row, {"tokens": spending.c.tokens + tokens})
    with db.writing() as connection:
        return connection.scalar(upsert.returning(spending.c.tokens))


def spent(db: Database, own: Sequence[ReferenceSettings]) -> list[dict[str, Any]]:
    """Other workers' references too, whose budgets are not known here."""
    tokens = spending.c.tokens
    today = sa.func.sum(sa.case((spending.c.day == _today(), tokens), else_=0))
    query = sa.select(spending.c.reference, today, sa.func.sum(tokens))
    budgets = {reference.name: reference.daily_budget for reference in own}
    sums = dict.fromkeys(budgets, (0, 0))
    with db.reading() as connection:
        for name, *counts in connection.execute(query.group_by(spending.c.reference)):
            sums[name] = int(counts[0]), int(counts[1])
    return [
        {
            "name": name,
            "tokens_today": today,
            "tokens": total,
            "daily_budget": budgets.get(name),
        }
        for name, (today, total) in sorted(sums.items())
    ]
