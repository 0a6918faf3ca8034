# SPDX-License-Identifier: Apache-2.0
"""Puts answers that have a verdict back in the queue."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from vllm_audit.store.schema import REFUSED, answers, contents

# One transaction holds up the gateway's writes under SQLite.
MOST_ANSWERS = 10_000


class Requeued(NamedTuple):
    answers: int = 0
    unpooled: int = 0
    """Of those, how many get a verdict but add no evidence."""


def requeue(
    tx: sa.Connection, name: str, first: int, last: int, max_pending: int
) -> Requeued:
    """The latest verdicts from `first` to `last` whose texts are kept."""
    row, most = answers.c, min(MOST_ANSWERS, max(max_pending // 2, 1))
    length = sa.func.length(contents.c.sample).label("length")
    kept = tx.execute(
        sa.select(row.id, row.number, row.size, row.is_unpooled, length)
        .join_from(answers, contents, row.id == contents.c.id)
        .where(row.provider == name, row.number.between(first, last))
        .where(row.verdict != REFUSED)
        .order_by(row.number.desc())
        .limit(most)
    ).all()
    if not kept:
        return Requeued()
    pooled_from, now = _fair_from(kept, max(first, last - most + 1), last), time.time()
    changes = [
        {
            "own": each.id,
            "size": each.length,
            "due_at": now - age * 1e-6,  # In the order in which they came.
            "is_unpooled": bool(each.is_unpooled) or each.number < pooled_from,
        }
        for age, each in enumerate(kept)
    ]
    judged = dict.fromkeys(("number", "verdict", "reason", "log10_total", "validator"))
    own = answers.update().where(row.id == sa.bindparam("own"))
    tx.execute(own.values(attempts=0, **judged), changes)
    cleared = dict.fromkeys(("result", "entry", "honest_at", "drop_at"))
    own = contents.update().where(contents.c.id == sa.bindparam("own"))
    tx.execute(own.values(cleared), [{"own": each.id} for each in kept])
    return Requeued(len(kept), sum(each["is_unpooled"] for each in changes))


def _fair_from(latest_first: Sequence[Any], first: int, last: int) -> int:
    """The number from which on no answer is missing, or kept only for looking bad. To
    add up the worst of an honest provider's answers would convict it."""
    fair = last + 1
    for expected, each in zip(range(last, first - 1, -1), latest_first, strict=False):
        if each.number != expected:
            break
        if each.size is None or expected == first:
            fair = expected
    return fair
