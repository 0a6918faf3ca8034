# SPDX-License-Identifier: Apache-2.0
"""The profile that each provider has been found to share with a validator."""

import json

import sqlalchemy as sa

from vllm_audit.store.database import Database
from vllm_audit.store.schema import offers

Key = tuple[str, str]
"""A provider's name, and a hash of a route and a model."""


def all_shared_profiles(db: Database) -> dict[Key, str | None]:
    with db.reading() as tx:
        rows = tx.execute(sa.select(offers)).all()
    return {(r.provider, r.subject): json.loads(r.offer).get("profile") for r in rows}


def save_shared_profile(db: Database, key: Key, profile: str | None) -> None:
    row = {"provider": key[0], "subject": key[1]}
    offer = {"offer": json.dumps({"profile": profile})}
    with db.writing() as tx:
        tx.execute(db.upsert(offers, row | offer, offer))
