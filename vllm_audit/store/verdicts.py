# SPDX-License-Identifier: Apache-2.0
"""Adds a verdict to a provider's standing, and to that under its validator alone."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.standing.provider import Standing
from vllm_audit.store.cases import LedgerChange, note_case
from vllm_audit.store.database import Database
from vllm_audit.store.doubted_validators import (
    DoubtedValidators,
    Opinion,
    ValidatorId,
    update_judgement,
)
from vllm_audit.store.schema import judgements, providers, seen
from vllm_verify.result import ValidationResponse

# They tell what has been done, and go on whoever's evidence is believed.
_TALLIES = "verdicts", "reasons", "tokens", "earlier", "passing"
# After this many, next to nothing is left of what came before.
_MOST_UNJUDGED = 1000


def locked_standing(db: Database, tx: sa.Connection, name: str) -> Standing:
    """A provider's verdicts and notices take this lock first."""
    first = {"name": name, "standing": "{}", "notified": Standing().state}
    db.insert_new(tx, providers, first)
    query = sa.select(providers.c.standing).where(providers.c.name == name)
    return Standing.model_validate_json(
        tx.execute(query.with_for_update()).scalar_one()
    )


@contextmanager
def changing_standing(db: Database, tx: sa.Connection, name: str) -> Iterator[Standing]:
    yield (standing := locked_standing(db, tx, name))
    stored = providers.update().where(providers.c.name == name)
    tx.execute(stored.values(standing=standing.model_dump_json()))


def add_unjudged(db: Database, tx: sa.Connection, name: str, count: int) -> None:
    """For answers that were due to be checked, and will get no verdict."""
    with changing_standing(db, tx, name) as standing:
        for _ in range(min(count, _MOST_UNJUDGED)):
            standing.ledger.add_unjudged()


def add_verdict(
    db: Database,
    tx: sa.Connection,
    before: Standing,
    sample: AuditedAnswer,
    result: ValidationResponse,
    judge: ValidatorId,
    is_pooled: bool = True,
    answer_id: str | None = None,
) -> tuple[Standing, LedgerChange]:
    """Store and return the provider's new standing, with what the verdict did to it.

    A verdict from a validator that is not in doubt sets aside the evidence of those
    that are. The standing then goes on from what this one alone has found.
    """
    name, doubts = sample.provider, DoubtedValidators(tx)
    doubts.confirm_convictions(tx)
    replaced = [] if judge in doubts.doubted else doubts.about(name, before)
    standing = before.model_copy(deep=True)
    with _judgement(db, tx, name, judge) as (own, was_set_aside):
        if replaced and not own.checked:  # Or a repeated prompt could never count.
            tx.execute(seen.delete().where(seen.c.provider == name))
        new_keys: list[bytes] = []
        repeats, own_before = set[str](), own.model_copy(deep=True)

        def is_new(key: bytes) -> bool:
            if answer := is_pooled and _is_unseen(db, tx, name, key, before):
                new_keys.append(key)
            elif key not in new_keys:
                repeats.add(key.hex())
            return answer

        standing.add(sample, result, is_new, answer_id)
        own.add(sample, result, _once_each(new_keys), answer_id)

    is_left_out = was_set_aside and judge in doubts.doubted
    if standing.ledger.contradictions:  # Exact proof needs no weights.
        replaced, is_left_out = [], False
    if replaced or is_left_out:
        tallies = {field: getattr(standing, field) for field in _TALLIES}
        standing = (own if replaced else before).model_copy(update=tallies)
    for other in replaced:
        tx.execute(update_judgement(name, other).values(is_set_aside=True))
    if was_set_aside and not is_left_out:
        tx.execute(update_judgement(name, judge).values(is_set_aside=False))
    stored = providers.update().where(providers.c.name == name)
    tx.execute(stored.values(standing=standing.model_dump_json()))
    if replaced:
        tx.execute(stored.values(case_from=None, case_to=None))
    start = own_before if replaced else before.model_copy(deep=True)
    if not is_left_out:  # Another policy may have set the evidence aside.
        start.policies.follow(sample.policy, result, start.ledger)
    entry = LedgerChange(
        before=start.ledger, after=standing.ledger, repeats=sorted(repeats)
    )
    entry.is_left_out = is_left_out
    note_case(tx, name, standing.last_number, entry)
    return standing, entry


@contextmanager
def _judgement(
    db: Database, tx: sa.Connection, name: str, judge: ValidatorId
) -> Iterator[tuple[Standing, bool]]:
    key = {"provider": name, "validator": judge.address, "profile": judge.profile}
    db.insert_new(tx, judgements, key | {"standing": "{}", "is_set_aside": False})
    row = tx.execute(sa.select(judgements).filter_by(**key)).one()
    yield (own := Standing.model_validate_json(row.standing)), row.is_set_aside
    opinion = Opinion.of(own, row.opinion)
    tx.execute(
        update_judgement(name, judge).values(
            standing=own.model_dump_json(), opinion=opinion
        )
    )


def _is_unseen(
    db: Database, tx: sa.Connection, name: str, key: bytes, standing: Standing
) -> bool:
    ledger = f"{name}/{standing.earlier}" if standing.earlier else name
    own = hashlib.sha256(key + f" {ledger}".encode()).digest()[:16]
    last = {"provider": name, "number": standing.last_number + 1}
    if db.insert_new(tx, seen, {"key": own, **last}):
        return True
    # What keeps coming is never forgotten.
    tx.execute(seen.update().where(seen.c.key == own).values(last))
    return False


def _once_each(keys: list[bytes]) -> Callable[[bytes], bool]:
    left = set(keys)

    def is_new(key: bytes) -> bool:
        answer = key in left
        left.discard(key)
        return answer

    return is_new
