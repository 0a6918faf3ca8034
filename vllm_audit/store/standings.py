# SPDX-License-Identifier: Apache-2.0
"""What the page, the API and the metrics show. No query grows with the verdicts."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sqlalchemy as sa

from vllm_audit.sample import Sample
from vllm_audit.standing import Standing
from vllm_audit.store.database import Database
from vllm_audit.store.schema import answers, contents, counters, providers
from vllm_verify.result import ValidationResponse

# Every other counter is a cause of skipping.
ANSWERS = "answers"
_HISTORY_POINTS = 120


@dataclass
class Summary:
    name: str
    standing: Standing = field(default_factory=Standing)
    pending: int = 0
    answers: int = 0
    """That passed through a gateway, picked or not."""
    skipped: dict[str, int] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        standing, ledger = self.standing, self.standing.ledger
        return {
            "name": self.name,
            "state": standing.state,
            **standing.verdicts,
            "pending": self.pending,
            "answers": self.answers,
            "tokens_checked": standing.tokens,
            "log10_evidence": ledger.distance.log10_total,
            "log10_bound": ledger.threshold,
            "reasons": standing.reasons,
            "skipped": self.skipped,
        }


class Kept(NamedTuple):
    row: Any
    sample: Sample | None
    """None once an honest answer has been dropped."""
    result: ValidationResponse | None


def add_counts(
    db: Database, tx: sa.Connection, counts: Mapping[tuple[str, str], int]
) -> None:
    for (provider, name), count in sorted(counts.items()):  # In one order of locks.
        row = db.insert(counters).values(provider=provider, name=name, value=count)
        more = {"value": counters.c.value + count}
        tx.execute(
            row.on_conflict_do_update(index_elements=["provider", "name"], set_=more)
        )


def summaries(db: Database, configured: Iterable[str]) -> list[Summary]:
    found = {name: Summary(name) for name in configured}

    def of(name: str) -> Summary:
        return found.setdefault(name, Summary(name))

    waiting = sa.select(answers.c.provider).where(answers.c.due_at >= 0).cte()
    waiting = waiting.prefix_with("MATERIALIZED")  # Or it goes through every verdict.
    pending = sa.select(waiting.c.provider, sa.func.count()).group_by(
        waiting.c.provider
    )
    with db.reading() as tx:
        # In this order, so that no answer is missing from both counts.
        for name, count in tx.execute(pending):
            of(name).pending = count
        for name, text, *_ in tx.execute(sa.select(providers)):
            of(name).standing = Standing.model_validate_json(text)
        for name, counter, value in tx.execute(sa.select(counters)):
            if counter == ANSWERS:
                of(name).answers = value
            else:
                of(name).skipped[counter] = value
    return list(found.values())


def history(db: Database, summary: Summary) -> list[Any]:
    """Evenly spaced verdicts, with the last."""
    checked = summary.standing.checked
    numbers = {
        -(-checked * i // _HISTORY_POINTS) for i in range(1, _HISTORY_POINTS + 1)
    }
    query = sa.select(answers).where(
        answers.c.provider == summary.name, answers.c.number.in_(numbers)
    )
    with db.reading() as tx:
        return list(tx.execute(query.order_by(answers.c.number)))


def latest(
    db: Database, provider: str, verdict: str, count: int, before: int = 2**62
) -> list[Any]:
    query = sa.select(answers).where(
        answers.c.provider == provider,
        answers.c.verdict == verdict,
        answers.c.number < before,
    )
    with db.reading() as tx:
        return list(tx.execute(query.order_by(answers.c.number.desc()).limit(count)))


def find_answer(db: Database, answer_id: str) -> Kept | None:
    both = answers.outerjoin(contents, answers.c.id == contents.c.id)
    query = sa.select(answers, contents.c.sample, contents.c.result).select_from(both)
    with db.reading() as tx:
        row = tx.execute(query.where(answers.c.id == answer_id)).first()
    if row is None:
        return None
    result = row.result and ValidationResponse.model_validate_json(
        zlib.decompress(row.result)
    )
    return Kept(row, row.sample and Sample.unpack(row.sample), result)
