# SPDX-License-Identifier: Apache-2.0
"""Closes a provider's ledger and starts another. The old one is kept as history."""

import json
import time
from typing import Any, NamedTuple

import sqlalchemy as sa

from vllm_audit.config.settings import Config
from vllm_audit.standing.provider import Standing
from vllm_audit.store.database import Database, update_row
from vllm_audit.store.doubted_validators import DoubtedValidators
from vllm_audit.store.rejudging import Requeued, requeue
from vllm_audit.store.schema import dismissals, judgements, providers
from vllm_audit.store.verdicts import locked_standing
from vllm_audit.store.webhook_outbox import announce
from vllm_verify.cli.exits import CommandError

MAX_NOTE_CHARACTERS = 2000


class NumberedLedger(NamedTuple):
    """One of a provider's ledgers, which are numbered from 1."""

    number: int
    standing: Standing
    state: str
    why: str
    case_from: int | None
    case_to: int | None
    note: str | None = None
    """Why it was dismissed, if it was."""


def read_ledger(
    tx: sa.Connection, name: str, number: int | None = None
) -> NumberedLedger:
    """By default the present one."""
    row = tx.execute(sa.select(providers).filter_by(name=name)).first()
    if row is None:
        raise CommandError(f"The database has no verdict on a provider named {name!r}.")
    closed = sa.select(sa.func.count()).where(dismissals.c.provider == name)
    present = tx.execute(closed).scalar_one() + 1
    if number in (None, present):
        standing = Standing.model_validate_json(row.standing)
        own = DoubtedValidators(tx).summary(name, standing)
        finding = own.state, own.why, row.case_from, row.case_to
        return NumberedLedger(present, standing, *finding)
    if number is None or not 1 <= number < present:
        raise CommandError(f"The ledgers of {name} are numbered from 1 to {present}.")
    query = sa.select(dismissals).filter_by(provider=name, ledger=number)
    old = tx.execute(query).one()
    standing, shown = Standing.model_validate_json(old.standing), json.loads(old.shown)
    finding = shown["state"], shown["why"], old.case_from, old.case_to
    return NumberedLedger(number, standing, *finding, shown["note"])


def dismiss(
    db: Database,
    config: Config,
    name: str,
    note: str,
    judges_again: bool = False,
    from_ledger: int | None = None,
    expected: int | None = None,
) -> tuple[NumberedLedger, Requeued]:
    """Return the closed ledger. With `judges_again`, the answers that are kept of it,
    or of all since `from_ledger`, are queued for the new one."""
    if not 0 < len(note := note.strip()) <= MAX_NOTE_CHARACTERS:
        raise CommandError(f"Say why, in 1 to {MAX_NOTE_CHARACTERS:,} characters.")
    with db.writing() as tx:
        read_ledger(tx, name)  # Or the lock would add a provider.
        old = locked_standing(db, tx, name)
        ledger, oldest = read_ledger(tx, name), read_ledger(tx, name, from_ledger)
        if expected and expected < ledger.number:  # A second click has nothing to do.
            return read_ledger(tx, name, expected), Requeued()
        if expected not in (None, ledger.number):
            raise CommandError(f"Ledger {expected} of {name} is not the present one.")
        if oldest.standing.earlier == old.last_number:
            raise CommandError(f"The ledger of {name} has no verdict to dismiss.")
        requeued = Requeued()
        if judges_again:
            span = oldest.standing.earlier + 1, old.last_number
            requeued = requeue(tx, name, *span, config.max_pending)
        _close(tx, name, ledger, note, requeued)
        new = Standing(earlier=old.last_number)
        afresh = {"standing": new.model_dump_json(), "case_from": None, "case_to": None}
        update_row(tx, providers, name, **afresh)
        announce(tx, name, new, ledger.state, None)
    return ledger, requeued


def _close(
    tx: sa.Connection, name: str, ledger: NumberedLedger, note: str, requeued: Requeued
) -> None:
    standing = ledger.standing
    shown: dict[str, Any] = {
        "ledger": ledger.number,
        "dismissed_at": time.time(),
        "note": note,
        "state": ledger.state,
        "why": ledger.why,
        **standing.verdicts,
        "tokens_checked": standing.tokens,
        "log10_evidence": standing.ledger.distance.log10_total,
        "judged_again": requeued.answers,
    }
    row = {"provider": name, "ledger": ledger.number, "shown": json.dumps(shown)}
    row |= {"case_from": ledger.case_from, "case_to": ledger.case_to}
    tx.execute(dismissals.insert(), row | {"standing": standing.model_dump_json()})
    # They stay on their validators' record. Or to dismiss one of two providers would
    # lift the doubt on a wrong validator, and convict the other.
    own = judgements.update().filter_by(provider=name)
    tx.execute(own.values(provider=f"{name}/{ledger.number}"))
