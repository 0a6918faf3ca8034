# SPDX-License-Identifier: Apache-2.0
"""How each validator has fared."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import sqlalchemy as sa

from vllm_audit.standing.validator_advice import cause_of_reference
from vllm_audit.standing.validator_health import Health
from vllm_audit.store.database import Database, update_row
from vllm_audit.store.schema import validators
from vllm_verify.verdicts import Reason

_LISTED_SECONDS = 7 * 24 * 3600


class FailedTry(NamedTuple):
    """One try at one validator that gave no verdict."""

    address: str
    cause: str
    """A client's Cause, or a Reason that may pass."""
    detail: str


def list_validators(db: Database, addresses: Iterable[str]) -> None:
    with db.writing() as tx:
        for address in sorted(addresses):  # In one order of locks.
            with _changing(db, tx, address) as health:
                health.listed_at = time.time()


def note_outages(
    db: Database, outages: Mapping[str, dict[str, str | None]], local_address: str
) -> None:
    with db.writing() as tx:
        for address in sorted(outages):
            with _changing(db, tx, address) as health:
                health.outages = outages[address]
                health.is_reference = address == local_address


def note_verdict(db: Database, tx: sa.Connection, address: str, profile: str) -> None:
    with _changing(db, tx, address) as health:
        health.profile, health.trouble, health.trouble_since = profile, None, None
        health.last_verdict_at = health.last_try_at = health.listed_at = time.time()
        health.verdicts, health.reference_trouble = health.verdicts + 1, None
        if len(health.outages) == 1:  # That one has just answered.
            health.outages = {}


def note_failed_tries(db: Database, failures: Iterable[FailedTry]) -> None:
    """Their details stay out, since a validator may quote a prompt."""
    with db.writing() as tx:
        for address, cause, detail in sorted(failures):
            with _changing(db, tx, address) as health:
                health.last_try_at = health.listed_at = now = time.time()
                health.trouble, health.reference_trouble = cause, None
                if cause == Reason.REFERENCE_FAILED:
                    health.reference_trouble = cause_of_reference(detail)
                health.trouble_since = health.trouble_since or now
                health.troubles[cause] = health.troubles.get(cause, 0) + 1


def read_health(tx: sa.Connection) -> list[Health]:
    """Of the validators that were in use in the last week."""
    query = sa.select(validators.c.health).order_by(validators.c.address)
    found = map(Health.model_validate_json, tx.scalars(query))
    return [each for each in found if time.time() - each.listed_at < _LISTED_SECONDS]


@contextmanager
def _changing(db: Database, tx: sa.Connection, address: str) -> Iterator[Health]:
    first = Health(address=address).model_dump_json()
    row = db.locked_row(tx, validators, address=address, health=first)
    yield (health := Health.model_validate_json(row.health))
    update_row(tx, validators, address, health=health.model_dump_json())
