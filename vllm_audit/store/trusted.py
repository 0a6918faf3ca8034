# SPDX-License-Identifier: Apache-2.0
"""The standings of the providers that are known to be honest."""

from collections.abc import Collection

import sqlalchemy as sa

from vllm_audit.standing.provider import Standing
from vllm_audit.store.database import Database
from vllm_audit.store.schema import providers


def standings_of(db: Database, names: Collection[str]) -> list[Standing]:
    query = sa.select(providers.c.standing).where(providers.c.name.in_(names))
    with db.reading() as tx:
        return list(map(Standing.model_validate_json, tx.scalars(query)))
