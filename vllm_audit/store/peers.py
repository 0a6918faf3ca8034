# SPDX-License-Identifier: Apache-2.0
"""What a provider's standing takes from those of the others."""

from collections import defaultdict
from collections.abc import Collection

import sqlalchemy as sa

from vllm_audit.standing.error_history import median_of
from vllm_audit.standing.provider import Standing
from vllm_audit.store.database import Database
from vllm_audit.store.schema import providers
from vllm_audit.store.verdicts import locked_standing
from vllm_verify.evidence.error_size import Estimate
from vllm_verify.evidence.ledger import Ledger

# A smaller change is not worth a write.
_NOTABLE_SHARE = 0.03


def ledgers_of(db: Database, names: Collection[str]) -> list[Ledger]:
    query = sa.select(providers.c.standing).where(providers.c.name.in_(names))
    with db.reading() as tx:
        return [Standing.model_validate_json(text).ledger for text in tx.scalars(query)]


def compare_errors(db: Database, standings: dict[str, Standing]) -> None:
    """Gives each provider its peers' errors, here and in the database."""
    by_model: dict[str, dict[str, Estimate]] = defaultdict(dict)
    for name, standing in standings.items():
        for own in standing.errors.values():
            if own.current and not standing.ledger.evidence_convicts:
                by_model[own.model][name] = own.current
    for name, standing in standings.items():
        changed = {}
        for key, own in standing.errors.items():
            peers = median_of([e for n, e in by_model[own.model].items() if n != name])
            if _differ(peers, own.peers):
                own.peers = changed[key] = peers
        if changed:
            _store(db, name, changed)


def _differ(new: Estimate | None, old: Estimate | None) -> bool:
    if new is None or old is None:
        return new != old
    return abs(new.high - old.high) > _NOTABLE_SHARE * old.high


def _store(db: Database, name: str, peers: dict[str, Estimate | None]) -> None:
    with db.writing() as tx:
        standing = locked_standing(db, tx, name)
        for key in peers.keys() & standing.errors.keys():
            standing.errors[key].peers = peers[key]
        stored = providers.update().where(providers.c.name == name)
        tx.execute(stored.values(standing=standing.model_dump_json()))
