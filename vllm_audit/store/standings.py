# SPDX-License-Identifier: Apache-2.0
"""What the page, the API and the metrics show. No query grows with the verdicts."""

import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.config.routers import split_standing
from vllm_audit.standing.peers import Peers
from vllm_audit.standing.provider import Standing
from vllm_audit.standing.summary import Summary
from vllm_audit.standing.validator_health import Health
from vllm_audit.store.actions_taken import add_actions
from vllm_audit.store.backlog import read_backlog
from vllm_audit.store.database import Database
from vllm_audit.store.doubted_validators import DoubtedValidators, ValidatorId
from vllm_audit.store.health import read_health
from vllm_audit.store.schema import REFUSED, answers, contents, counters, providers
from vllm_verify.result import ValidationResponse

# Every other counter is a cause of skipping.
ANSWERS, _FAILING = "answers", "errors_since_an_answer"
_ERROR = "provider_error"
_HISTORY_POINTS = 120
_last_read: dict[str, tuple[str, Standing]] = {}


class Overview(NamedTuple):
    providers: list[Summary]
    validators: list[Health]


class StoredAnswer(NamedTuple):
    row: Any
    sample: AuditedAnswer | None
    """None once it has been dropped."""
    result: ValidationResponse | None


def add_counts(
    db: Database, tx: sa.Connection, counts: Mapping[tuple[str, str], int]
) -> dict[tuple[str, str], int]:
    """Return their new values."""
    values = {}
    # Each is added to what is there, or to nothing.
    changes = {key: (1, count) for key, count in counts.items()}
    # A router has the errors, and its upstreams the answers.
    totals = Counter[tuple[str, str]]()
    for (standing, name), count in counts.items():
        totals[split_standing(standing)[0], name] += count
    for provider in {own for own, name in totals if name in (ANSWERS, _ERROR)}:
        good, bad = totals[provider, ANSWERS], totals[provider, _ERROR]
        changes[provider, _FAILING] = int(not good), max(bad - good, 0)
    for (provider, name), (kept, count) in sorted(changes.items()):  # Locks, in order.
        row = {"provider": provider, "name": name, "value": count}
        upsert = db.upsert(counters, row, {"value": kept * counters.c.value + count})
        values[provider, name] = tx.scalar(upsert.returning(counters.c.value))
    return values


def read_standings(tx: sa.Connection) -> dict[str, Standing]:
    """Callers share them, and so must not change them."""
    standings = {}
    for name, text in tx.execute(sa.select(providers.c.name, providers.c.standing)):
        if (known := _last_read.get(name)) is None or known[0] != text:
            known = _last_read[name] = text, Standing.model_validate_json(text)
        standings[name] = known[1]
    return standings


def standings_of(db: Database, names: Collection[str]) -> list[Standing]:
    query = sa.select(providers.c.standing).where(providers.c.name.in_(names))
    with db.reading() as tx:
        return list(map(Standing.model_validate_json, tx.scalars(query)))


def overview(db: Database, configured: Iterable[str]) -> Overview:
    with db.reading() as tx:
        health, doubts = read_health(tx), DoubtedValidators(tx)
        standings = read_standings(tx)
        found: dict[str, Summary] = {}
        peers = Peers(standings)

        def of(name: str) -> Summary:
            if name not in found:
                found[name] = doubts.summary(name, standings.get(name) or Standing())
                found[name].validators, found[name].peers = health, peers
            return found[name]

        for name in *configured, *standings:
            of(name)
        for group in read_backlog(tx):
            of(group.provider).backlog.append(group)
        for name, counter, value in tx.execute(sa.select(counters)):
            if counter == ANSWERS:
                of(name).answers = value
            elif counter == _FAILING:
                of(name).errors_in_a_row = value
            else:
                of(name).skipped[counter] = value
        for summary in list(found.values()):
            router, upstream = split_standing(summary.name)
            if upstream:
                of(router).upstreams.append(summary)
        add_actions(tx, found, configured if isinstance(configured, Mapping) else {})
    for own in health:
        judge = ValidatorId(own.address, own.profile)
        own.disagrees_with = doubts.doubted.get(judge, [])
    return Overview(list(found.values()), health)


def summaries(db: Database, configured: Iterable[str]) -> list[Summary]:
    return overview(db, configured).providers


def history(db: Database, summary: Summary, most: int) -> list[Any]:
    """Evenly spaced among the latest `most` verdicts, with the last."""
    last, span = summary.standing.last_number, min(summary.standing.checked, most)
    if not span:
        return []
    numbers = {last - span * i // _HISTORY_POINTS for i in range(_HISTORY_POINTS)}
    query = sa.select(answers).where(
        answers.c.provider == summary.name, answers.c.number.in_(numbers)
    )
    with db.reading() as tx:
        rows = tx.execute(query.order_by(answers.c.number))
        return [row for row in rows if row.verdict != REFUSED]


def is_known(db: Database, answer_id: str) -> bool:
    with db.reading() as tx:
        return bool(tx.scalar(sa.select(answers.c.id).filter_by(id=answer_id)))


def find_answer(db: Database, answer_id: str) -> StoredAnswer | None:
    query = sa.select(answers, contents.c.sample, contents.c.result, contents.c.entry)
    query = query.outerjoin_from(answers, contents, answers.c.id == contents.c.id)
    with db.reading() as tx:
        row = tx.execute(query.where(answers.c.id == answer_id)).first()
    if row is None:
        return None
    result = row.result and ValidationResponse.model_validate_json(
        zlib.decompress(row.result)
    )
    sample = row.sample and AuditedAnswer.unpack(row.sample)
    if sample and result and result.distance:  # It may have changed in the queue.
        sample = replace(sample, policy=result.policy)
    return StoredAnswer(row, sample, result)
