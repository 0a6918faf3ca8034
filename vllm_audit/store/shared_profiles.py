# SPDX-License-Identifier: Apache-2.0
"""The profile that each provider has been found to share with a validator."""

import sqlalchemy as sa
from pydantic import BaseModel

from vllm_audit.store.database import Database
from vllm_audit.store.schema import offers


class SharedProfile(BaseModel):
    """One that a release stored has more fields, which nothing needs."""

    profile: str | None = None


def all_shared_profiles(db: Database) -> dict[tuple[str, str], SharedProfile]:
    with db.reading() as tx:
        return {
            (row.provider, row.subject): SharedProfile.model_validate_json(row.offer)
            for row in tx.execute(sa.select(offers))
        }


def save_shared_profile(
    db: Database, provider: str, subject: str, offer: SharedProfile
) -> None:
    key, value = {"provider": provider, "subject": subject}, offer.model_dump_json()
    row = db.insert(offers).values(**key, offer=value)
    with db.writing() as tx:
        tx.execute(
            row.on_conflict_do_update(index_elements=list(key), set_={"offer": value})
        )
