# SPDX-License-Identifier: Apache-2.0
"""A provider's case: the unbroken run of verdicts over which its evidence rose.

Each of them may be `honest` by itself, so their texts are kept as evidence from when
the run passes 100 to 1. A bundle can then add up the same evidence again.
"""

from typing import Any

import sqlalchemy as sa
from pydantic import BaseModel, field_serializer

from vllm_audit.store.database import update_row
from vllm_audit.store.schema import answers, contents, providers
from vllm_verify.evidence.ledger import SUSPECT_LOG10_EVIDENCE, Ledger, State

UNCONTROLLED = "uncontrolled"
_CASE = sa.select(providers.c.case_from, providers.c.case_to).filter_by(
    name=sa.bindparam("name")
)


class LedgerChange(BaseModel):
    """What one verdict did to the ledger."""

    before: Ledger
    after: Ledger
    repeats: list[str] = []
    """Its keys that earlier answers had, in hexadecimal. Those count once."""
    is_left_out: bool = False
    """Its validator's evidence had been set aside."""

    @field_serializer("before", "after")
    def _without_models(self, ledger: Ledger) -> dict[str, Any]:
        """They convict nobody, and are most of its size."""
        return ledger.model_dump(mode="json", exclude={"models"})


def log10_totals(ledger: Ledger) -> dict[str, float]:
    """Of each alarm that accuses. An uncontrolled one cannot convict."""
    totals = {"distance": ledger.distance.log10_total}
    for name, own in ledger.lineup.items():
        totals[f"lineup {name}"] = own.log10_controlled
        totals[f"{UNCONTROLLED} {name}"] = own.log10_total
    return totals


def note_case(tx: sa.Connection, name: str, number: int, entry: LedgerChange) -> None:
    """Call it with each verdict, under the provider's lock."""
    first, last = known = tuple(tx.execute(_CASE, {"name": name}).one())
    before, after = (max(log10_totals(x).values()) for x in (entry.before, entry.after))
    if entry.before.state is State.FRAUD:
        # The texts from before 100 to 1 may be gone, so later ones make up for them.
        beyond = before - entry.before.threshold
        if last == number - 1 and 0 <= beyond < SUSPECT_LOG10_EVIDENCE:
            last = number
    elif entry.after.contradictions:
        first = last = number
    else:
        if before <= 0 or first is None:
            first, last = number, None
        if after >= SUSPECT_LOG10_EVIDENCE:
            last = number
    if (first, last) != known:
        update_row(tx, providers, name, case_from=first, case_to=last)


def hold_case(tx: sa.Connection, name: str, is_wanted: bool) -> None:
    """Make the honest answers of the case evidence, by giving them a size. Those of a
    case that is over lose theirs."""
    first, last = tx.execute(_CASE, {"name": name}).one()
    held = sa.select(answers.c.id, answers.c.verdict, answers.c.number).where(
        answers.c.provider == name, answers.c.size.is_not(None)
    )
    # Or it goes through every honest verdict.
    row = held.cte().prefix_with("MATERIALIZED").c
    over = sa.select(row.id).where(row.verdict == "honest")
    if is_wanted and last:
        over = over.where(~row.number.between(first, last))
        size = sa.func.length(contents.c.sample) + sa.func.length(contents.c.result)
        kept = sa.select(size).where(contents.c.id == answers.c.id)
        new = answers.update().filter_by(provider=name, verdict="honest", size=None)
        new = new.where(answers.c.number.between(first, last), kept.exists())
        tx.execute(new.values(size=kept.scalar_subquery()))
    for answer_id in tx.scalars(over).all():
        update_row(tx, answers, answer_id, size=None)
