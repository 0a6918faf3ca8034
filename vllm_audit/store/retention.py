# SPDX-License-Identifier: Apache-2.0
"""Drops what the settings no longer keep. It never touches an answer that waits."""

import time
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from vllm_audit.config.settings import Config
from vllm_audit.store.cases import hold_case
from vllm_audit.store.database import Database, update_row
from vllm_audit.store.schema import REFUSED, answers, contents, notices, providers, seen
from vllm_audit.store.verdicts import locked_standing
from vllm_audit.store.webhook_outbox import GIVE_UP_SECONDS

# Rows in one transaction, which holds up the gateway's writes under SQLite.
_BATCH = 2000
# An honest answer is evidence only as a part of the case against its provider.
_GRAVEST_FIRST = "fraud", "honest", "inconclusive", REFUSED
_IS_NO_EVIDENCE = answers.c.size.is_(None)


class Retention:
    """Each method returns whether there is more to drop."""

    def __init__(self, config: Config, db: Database) -> None:
        self._config, self._db = config, db
        self._is_log_clean = False  # A killed process may have left it so.
        self._settled: dict[str, int] = {}
        """Each verdict changes its provider's row. Until then it needs no work."""

    def apply(self) -> bool:
        """To the whole database, which is for `serve` and `work` to do."""
        now, config = time.time(), self._config
        with self._db.writing() as tx:
            given_up = notices.c.created_at < now - GIVE_UP_SECONDS
            tx.execute(notices.delete().where(given_up))
        with self._db.reading() as tx:
            rows = {row.name: hash(row) for row in tx.execute(sa.select(providers))}
        names = [name for name in rows if rows[name] != self._settled.get(name)]
        for name in names:
            self._hold_case(name)
        is_old = contents.c.honest_at < now - 3600 * config.keep_honest_hours
        has_more = self._drop_texts(is_old)
        for name in names:
            if self._trim_verdicts(name) | self._trim_evidence(name):
                has_more = True
            else:
                self._settled[name] = rows[name]
        return self.drop_expired() | has_more

    def drop_expired(self) -> bool:
        """The texts that a run of `import` or `probe` was told to keep until now."""
        is_due = contents.c.drop_at <= time.time()
        owners = sa.select(answers.c.provider).where(answers.c.id == contents.c.id)
        with self._db.reading() as tx:
            names = tx.scalars(owners.where(is_due, _IS_NO_EVIDENCE).distinct()).all()
        for name in names:
            self._hold_case(name)
        has_more = self._drop_texts(is_due)
        self._is_log_clean = self._is_log_clean or self._db.empty_log()
        return has_more

    def _hold_case(self, name: str) -> None:
        is_wanted = self._config.keep_case and self._config.keep_honest_hours > 0
        with self._db.writing() as tx:
            locked_standing(self._db, tx, name)
            hold_case(tx, name, is_wanted)

    def _drop_texts(self, is_due: sa.ColumnElement[bool]) -> bool:
        is_held = sa.exists().where(answers.c.id == contents.c.id, ~_IS_NO_EVIDENCE)
        due = sa.select(contents.c.id).where(is_due, ~is_held).limit(_BATCH)
        due = due.correlate(None)
        with self._db.writing() as tx:
            return self._delete_contents(tx, due) == _BATCH

    def _trim_verdicts(self, name: str) -> bool:
        with self._db.writing() as tx:
            number = locked_standing(self._db, tx, name).last_number
            last = number - self._config.keep_verdicts
            done = self._db.locked_row(tx, providers, name=name).trimmed_to
            if (end := min(last, done + _BATCH)) <= done:
                return False
            old = (
                answers.c.provider == name,
                answers.c.number.between(done + 1, end),
                _IS_NO_EVIDENCE,
            )
            self._delete_contents(tx, sa.select(answers.c.id).where(*old))
            tx.execute(answers.delete().where(*old))
            tx.execute(
                seen.delete().filter_by(provider=name).where(seen.c.number <= end)
            )
            update_row(tx, providers, name, trimmed_to=end)
        return end < last

    def _trim_evidence(self, name: str) -> bool:
        config, row = self._config, answers.c
        most = config.keep_evidence, config.keep_evidence_mib * 2**20
        is_kept = row.provider == name, row.size > 0, row.due_at.is_(None)
        totals = sa.select(sa.func.count(), sa.func.sum(row.size)).where(*is_kept)
        with self._db.reading() as tx:
            count, size = tx.execute(totals).one()
            if count <= most[0] and (size or 0) <= most[1]:
                return False
            query = sa.select(row.id, row.verdict, row.number, row.size)
            surplus = _surplus(tx.execute(query.where(*is_kept)).all(), *most)
        ids = surplus[:_BATCH]
        with self._db.writing() as tx:
            locked_standing(self._db, tx, name)
            done = sa.select(providers.c.trimmed_to).filter_by(name=name)
            is_old = (row.number <= done.scalar_subquery()) | (row.verdict == REFUSED)
            self._delete_contents(tx, ids)
            tx.execute(answers.delete().where(row.id.in_(ids), is_old))
            tx.execute(answers.update().where(row.id.in_(ids)).values(size=None))
        return len(surplus) > _BATCH

    def _delete_contents(self, tx: sa.Connection, ids: Any) -> int:
        count = tx.execute(contents.delete().where(contents.c.id.in_(ids))).rowcount
        self._is_log_clean &= not count
        return count


def _surplus(kept: Sequence[Any], most_answers: int, most_bytes: float) -> list[str]:
    """Half of the room goes to the first evidence, and the rest to the latest. In each
    half, `fraud` goes before other verdicts. The very first stays, however large."""
    left = {row.id: row for row in kept}
    count = size = 0
    for share, order in (0.5, 1), (1, -1):
        for row in sorted(
            left.values(),
            key=lambda row: (_GRAVEST_FIRST.index(row.verdict), order * row.number),  # noqa: B023
        ):
            fits = count + 1 <= share * most_answers
            if not count or fits and size + row.size <= share * most_bytes:
                count, size = count + 1, size + left.pop(row.id).size
    return list(left)
