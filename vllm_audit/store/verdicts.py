# SPDX-License-Identifier: Apache-2.0
"""Adds a verdict to a provider's standing, and to that under its validator alone."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.standing.provider import Standing
from vllm_audit.store.cases import LedgerChange, note_case
from vllm_audit.store.database import Database, update_row
from vllm_audit.store.doubted_validators import DoubtedValidators, Opinion, ValidatorId
from vllm_audit.store.schema import judgements, providers, seen
from vllm_verify.result import ValidationResponse

# They tell what has been done, and go on whoever's evidence is believed.
_TALLIES = "verdicts", "reasons", "tokens", "earlier", "passing"
# After this many, next to nothing is left of what came before.
_MOST_UNJUDGED = 1000


def locked_standing(db: Database, tx: sa.Connection, name: str) -> Standing:
    """A provider's verdicts and notices take this lock first."""
    row = db.locked_row(tx, providers, name=name, standing="{}", notified="unchecked")
    return Standing.model_validate_json(row.standing)


@contextmanager
def changing_standing(db: Database, tx: sa.Connection, name: str) -> Iterator[Standing]:
    yield (standing := locked_standing(db, tx, name))
    update_row(tx, providers, name, standing=standing.model_dump_json())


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
    is_pooled: bool,
    answer_id: str,
) -> tuple[Standing, LedgerChange]:
    """Store and return the provider's new standing, with what the verdict did to it.

    A verdict from a validator that is not in doubt sets aside the evidence of those
    that are. The standing then goes on from what this one alone has found.
    """
    name, doubts = sample.provider, DoubtedValidators(tx)
    doubts.confirm_convictions(tx)
    replaced = [] if judge in doubts.doubted else doubts.about(name, before)
    standing = _copy(before)
    with _judgement(db, tx, name, judge) as (own, was_set_aside):
        if replaced and not own.checked:  # Or a repeated prompt could never count.
            tx.execute(seen.delete().where(seen.c.provider == name))
        new_keys: list[bytes] = []
        repeats, start = set[str](), _copy(own if replaced else before)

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
        replaced, is_left_out, start = [], False, _copy(before)
    if replaced or is_left_out:
        tallies = {field: getattr(standing, field) for field in _TALLIES}
        standing = (own if replaced else before).model_copy(update=tallies)
    for other in replaced:
        update_row(tx, judgements, name, *other, is_set_aside=True)
    if was_set_aside and not is_left_out:
        update_row(tx, judgements, name, *judge, is_set_aside=False)
    update_row(tx, providers, name, standing=standing.model_dump_json())
    if replaced:
        update_row(tx, providers, name, case_from=None, case_to=None)
    if not is_left_out:  # Another policy may have set the evidence aside.
        start.policies.follow(sample.policy, result, start.ledger)
    entry = LedgerChange(before=start.ledger, after=standing.ledger)
    entry.repeats, entry.is_left_out = sorted(repeats), is_left_out
    note_case(tx, name, standing.last_number, entry)
    return standing, entry


@contextmanager
def _judgement(
    db: Database, tx: sa.Connection, name: str, judge: ValidatorId
) -> Iterator[tuple[Standing, bool]]:
    key = {"provider": name, "validator": judge.address, "profile": judge.profile}
    row = db.locked_row(tx, judgements, **key, standing="{}", is_set_aside=False)
    yield (own := Standing.model_validate_json(row.standing)), row.is_set_aside
    text, opinion = own.model_dump_json(), Opinion.of(own, row.opinion)
    update_row(tx, judgements, name, *judge, standing=text, opinion=opinion)


def _copy(standing: Standing) -> Standing:
    """Far quicker than a deep copy."""
    return Standing.model_validate_json(standing.model_dump_json())


def _is_unseen(
    db: Database, tx: sa.Connection, name: str, key: bytes, standing: Standing
) -> bool:
    ledger = f"{name}/{standing.earlier}" if standing.earlier else name
    own = hashlib.sha256(key + f" {ledger}".encode()).digest()[:16]
    last = {"provider": name, "number": standing.last_number + 1}
    if db.insert_new(tx, seen, {"key": own, **last}):
        return True
    # What keeps coming is never forgotten.
    update_row(tx, seen, own, **last)
    return False


def _once_each(keys: list[bytes]) -> Callable[[bytes], bool]:
    left = set(keys)

    def is_new(key: bytes) -> bool:
        answer = key in left
        left.discard(key)
        return answer

    return is_new
