# SPDX-License-Identifier: Apache-2.0
"""How many answers wait and why, and whether there is room for another."""

import hashlib
import json

import sqlalchemy as sa

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.config.settings import Config
from vllm_audit.standing.validator_health import OUTAGES, Waiting
from vllm_audit.store.schema import answers


def model_key(sample: AuditedAnswer) -> str:
    name = json.dumps(sample.model or sample.request.get("model"))
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def read_backlog(tx: sa.Connection, owner: str | None = None) -> list[Waiting]:
    kind = answers.c.provider, answers.c.model, answers.c.trouble, answers.c.model_name
    rows = sa.select(*kind, answers.c.size, answers.c.due_at).where(
        answers.c.due_at >= 0, answers.c.owner == owner if owner else sa.true()
    )
    # Or it goes through every verdict.
    row = rows.cte().prefix_with("MATERIALIZED").c
    own = row.provider, row.model, row.trouble
    totals = sa.func.count(), sa.func.sum(row.size), sa.func.min(row.due_at)
    name = sa.func.min(row.model_name)
    return [
        Waiting(provider, model, trouble, count, int(size or 0), since, named)
        for provider, model, trouble, count, size, since, named in tx.execute(
            sa.select(*own, *totals, name).group_by(*own)
        )
    ]


def fullness(config: Config, backlog: list[Waiting]) -> float:
    """The share of the queue that these take."""
    count, size = sum(g.answers for g in backlog), sum(g.size for g in backlog)
    return max(count / config.max_pending, size / 2**20 / config.max_pending_mib)


def has_room(config: Config, backlog: list[Waiting], sample: AuditedAnswer) -> bool:
    """Answers that a running validator keeps failing count double against more of
    their kind, so that they leave room for other providers and models."""
    kind = sample.provider, model_key(sample)
    stuck = [
        group
        for group in backlog
        if (group.provider, group.model) == kind
        and group.trouble not in (None, *OUTAGES)
    ]
    return fullness(config, backlog + stuck) < 1
