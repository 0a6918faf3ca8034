# SPDX-License-Identifier: Apache-2.0
"""How many answers wait and why, and whether there is room for another."""

import sqlalchemy as sa

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.config.settings import Config
from vllm_audit.standing.validator_health import OUTAGES, Waiting
from vllm_audit.store.schema import answers
from vllm_audit.store.search_index import listed_name


def read_backlog(tx: sa.Connection, owner: str | None = None) -> list[Waiting]:
    kind = answers.c.provider, answers.c.model_name, answers.c.trouble
    rows = sa.select(*kind, answers.c.size, answers.c.due_at).where(
        answers.c.due_at >= 0, answers.c.owner == owner if owner else sa.true()
    )
    # Or it goes through every verdict.
    row = rows.cte().prefix_with("MATERIALIZED").c
    own = row.provider, row.model_name, row.trouble
    size = sa.func.coalesce(sa.func.sum(row.size), 0).cast(sa.BigInteger)
    groups = sa.select(*own, sa.func.count(), size, sa.func.min(row.due_at))
    return [Waiting(*group) for group in tx.execute(groups.group_by(*own))]


def fullness(config: Config, backlog: list[Waiting]) -> float:
    """The share of the queue that these take."""
    count, size = sum(g.answers for g in backlog), sum(g.size for g in backlog)
    return max(count / config.max_pending, size / 2**20 / config.max_pending_mib)


def has_room(config: Config, backlog: list[Waiting], sample: AuditedAnswer) -> bool:
    """Answers that a running validator keeps failing count double against more of
    their kind, so that they leave room for other providers and models."""
    kind = sample.provider, listed_name(sample.request.get("model"))
    stuck = [
        group
        for group in backlog
        if (group.provider, group.model) == kind
        and group.trouble not in (None, *OUTAGES)
    ]
    return fullness(config, backlog + stuck) < 1
