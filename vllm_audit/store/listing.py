# SPDX-License-Identifier: Apache-2.0
"""Finds answers, the latest first. No query grows with the verdicts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from vllm_audit.standing.provider import Standing
from vllm_audit.store.database import Database
from vllm_audit.store.schema import REFUSED, answers, counters, providers, search
from vllm_audit.store.search_index import IS_UNREAD, words_of

WAITING = "waiting"
VERDICTS = "fraud", "inconclusive", REFUSED, "honest", WAITING
PAGE = 100
# One search reads this many texts, and then offers to go on.
TEXTS_A_SEARCH = 100_000
_MOST_GROUPS = 5000
_NO_QUOTES = str.maketrans('"“”„«»', "      ")
_START_OF_ID = re.compile("[0-9a-f]{8,}")


class Cursor(NamedTuple):
    """In the order of all answers."""

    created_at: float
    id: str


@dataclass(frozen=True)
class AnswerFilters:
    provider: str | None = None
    verdict: str | None = None
    model: str | None = None
    since: float | None = None
    below: Cursor | None = None
    before_number: int | None = None
    after_number: int | None = None
    text: str = ""


class AnswerPage(NamedTuple):
    rows: list[Any]
    rest: Cursor | None
    """What comes below this has not been looked at."""
    unread: int = 0
    """The texts that cannot be searched yet."""


def find(db: Database, filters: AnswerFilters, count: int = PAGE) -> AnswerPage:
    with db.reading() as tx:
        if filters.text:
            return _search(tx, filters, count)
        # With one verdict, every set of filters has an index in the order of time.
        rows: list[Any] = []
        for verdict in [filters.verdict] if filters.verdict else VERDICTS:
            query = _latest_first(_matching(filters, verdict), answers)
            rows += tx.execute(query.limit(count + 1))
    return _first(rows, count)


def last_verdicts(db: Database) -> list[Any]:
    """The latest answer with each verdict, for each model of each provider.

    It leaps through an index from one such group to the next.
    """
    names = "provider", "model_name", "verdict", "created_at"
    inner = answers.alias()
    key = [inner.c[name] for name in names]
    last = (
        sa.select(inner.c.id)
        .where(inner.c.model_name.is_not(None), inner.c.verdict.is_not(None))
        .order_by(*(column.desc() for column in key))
        .limit(1)
    )
    own = sa.select(
        answers.c.id, answers.c.number, *(answers.c[name] for name in names)
    )
    found = own.where(answers.c.id == last.scalar_subquery()).cte(recursive=True)
    # SQLite would seek by the first column alone if these were plain columns.
    start = sa.tuple_(*(found.c[name] + "" for name in names[:-1]), sa.literal(-1e300))
    below = last.where(sa.tuple_(*key) < start).correlate(found).scalar_subquery()
    found = found.union_all(own.join_from(found, answers, answers.c.id == below))
    with db.reading() as tx:
        return list(tx.execute(sa.select(found).limit(_MOST_GROUPS)))


def whole_id(db: Database, start: str) -> str:
    """From the start that a list shows, if only one answer has that."""
    with db.reading() as tx:
        found = _by_id(tx, AnswerFilters(text=start), 2)
    return found[0] if len(found) == 1 else start


def provider_names(db: Database) -> list[str]:
    with db.reading() as tx:
        return list(tx.scalars(sa.select(counters.c.provider).distinct()))


def is_dismissed(db: Database, row: Any) -> bool:
    """Whether this answer's verdict is in a ledger that has been closed."""
    with db.reading() as tx:
        text = tx.scalar(sa.select(providers.c.standing).filter_by(name=row.provider))
    earlier = Standing.model_validate_json(text or "{}").earlier
    return row.verdict not in (None, REFUSED) and row.number <= earlier


def _search(tx: sa.Connection, filters: AnswerFilters, count: int) -> AnswerPage:
    ids, end = _by_id(tx, filters, count), None
    if not ids:
        ids, end = _by_words(tx, filters, count)
    rows = tx.execute(_matching(AnswerFilters(), None).where(answers.c.id.in_(ids)))
    found = _first(list(rows), count)
    unread = tx.execute(sa.select(sa.func.count()).where(IS_UNREAD)).scalar_one()
    return AnswerPage(found.rows, found.rest or end, unread)


def _by_id(tx: sa.Connection, filters: AnswerFilters, count: int) -> list[str]:
    start = filters.text.translate(_NO_QUOTES).strip().lower()
    if not _START_OF_ID.fullmatch(start):
        return []
    later = sa.select(answers.c.id).where(answers.c.id >= start)
    near = later.order_by(answers.c.id).limit(count).subquery()
    passing = tx.scalars(sa.select(near).where(_passes(filters, near)))
    return [each for each in passing if each.startswith(start)]


def _by_words(
    tx: sa.Connection, filters: AnswerFilters, count: int
) -> tuple[list[str], Cursor | None]:
    """With the last text that was read, if there are more."""
    wanted = list(_in_time(filters, search))
    places = sa.select(search.c.created_at, search.c.id).where(*wanted)
    ends = tx.execute(_latest_first(places, search).offset(TEXTS_A_SEARCH - 1).limit(2))
    end = Cursor(*last[0]) if len(last := ends.all()) == 2 else None
    if end:
        wanted.append(sa.tuple_(search.c.created_at, search.c.id) >= end)
    for word in words_of(filters.text.translate(_NO_QUOTES)):
        wanted.append(search.c.words.contains(word, autoescape=True))
    hits = sa.select(search.c.id).where(*wanted, _passes(filters, search))
    return list(tx.scalars(_latest_first(hits, search).limit(count + 1))), end


def _passes(filters: AnswerFilters, ids: sa.FromClause) -> sa.ColumnElement[bool]:
    """Row by row. Given a join, a database may go through all that pass the filters."""
    own = _matching(filters, filters.verdict).with_only_columns(answers.c.id)
    own = own.where(answers.c.id == ids.c.id).correlate(ids)
    return own.scalar_subquery().is_not(None)


def _matching(filters: AnswerFilters, verdict: str | None) -> sa.Select:
    preview = sa.select(search.c.preview).where(search.c.id == answers.c.id)
    query = sa.select(answers, preview.scalar_subquery().label("preview"))
    query = query.where(*_in_time(filters, answers))
    if verdict:
        query = query.filter_by(verdict=None if verdict == WAITING else verdict)
    if filters.provider:
        query = query.filter_by(provider=filters.provider)
    if filters.model:
        query = query.filter_by(model_name=filters.model)
    if filters.before_number is not None:
        # The sum keeps it to an index that is in the order of time.
        query = query.where(answers.c.number + 0 < filters.before_number)
    if filters.after_number is not None:
        query = query.where(answers.c.number + 0 > filters.after_number)
    return query


def _in_time(
    filters: AnswerFilters, table: sa.Table
) -> Iterator[sa.ColumnElement[bool]]:
    if filters.since is not None:
        yield table.c.created_at >= filters.since
    if filters.below:
        yield sa.tuple_(table.c.created_at, table.c.id) < filters.below


def _latest_first(query: sa.Select, table: sa.Table) -> sa.Select:
    return query.order_by(table.c.created_at.desc(), table.c.id.desc())


def _first(rows: list[Any], count: int) -> AnswerPage:
    rows.sort(key=lambda row: (row.created_at, row.id), reverse=True)
    last = rows[count - 1] if len(rows) > count else None
    return AnswerPage(rows[:count], last and Cursor(last.created_at, last.id))
