# SPDX-License-Identifier: Apache-2.0
"""Who gave each verdict, how each validator fares, and what bounds the storage."""

import json

import sqlalchemy as sa
from alembic import op

revision, down_revision = "0002", "0001"


def upgrade() -> None:
    _add_columns()
    judgements = op.create_table(
        "judgements",
        sa.Column("provider", sa.Text, primary_key=True),
        sa.Column("validator", sa.Text, primary_key=True),
        sa.Column("profile", sa.Text, primary_key=True),
        sa.Column("standing", sa.Text, nullable=False),
        sa.Column("opinion", sa.Text),
        sa.Column("is_set_aside", sa.Boolean, nullable=False),
    )
    op.create_table(
        "validators",
        sa.Column("address", sa.Text, primary_key=True),
        sa.Column("health", sa.Text, nullable=False),
    )
    op.create_table(
        "spending",
        sa.Column("reference", sa.Text, primary_key=True),
        sa.Column("day", sa.Text, primary_key=True),
        sa.Column("tokens", sa.BigInteger, nullable=False),
    )
    # The new bounds leave alone whatever has a verdict already.
    op.execute(
        "UPDATE providers SET trimmed_to = (SELECT coalesce(max(number), 0) "
        "FROM answers WHERE provider = providers.name)"
    )
    op.execute(
        "UPDATE answers SET size = (SELECT length(sample) FROM contents "
        "WHERE id = answers.id) WHERE due_at IS NOT NULL"
    )
    _keep_convictions(judgements)


def _add_columns() -> None:
    for table, name, kind in (
        ("providers", "notified", sa.Text),
        ("answers", "validator", sa.Text),
        ("answers", "trouble", sa.Text),
        ("answers", "owner", sa.Text),
        ("answers", "model", sa.Text),
        ("answers", "size", sa.BigInteger),
        ("contents", "drop_at", sa.Double),
        ("seen", "provider", sa.Text),
        ("seen", "number", sa.BigInteger),
        ("notices", "owner", sa.Text),
    ):
        op.add_column(table, sa.Column(name, kind))
    op.add_column(
        "providers",
        sa.Column("trimmed_to", sa.BigInteger, nullable=False, server_default="0"),
    )
    op.create_index("seen_in_order", "seen", ["provider", "number"])
    for name, table, columns in (
        ("answers_by_attempts", "answers", ["attempts", "due_at"]),
        ("answers_by_owner", "answers", ["owner", "due_at"]),
        ("answers_by_size", "answers", ["provider", "size"]),
        ("contents_to_drop", "contents", ["drop_at"]),
    ):
        is_set = sa.text(f"{columns[-1]} IS NOT NULL")
        op.create_index(
            name, table, columns, sqlite_where=is_set, postgresql_where=is_set
        )


def _keep_convictions(judgements: sa.Table) -> None:
    """They go to a validator with no address, which is never doubted."""
    standings = op.get_bind().execute(sa.text("SELECT name, standing FROM providers"))
    same = {"validator": "", "profile": "", "opinion": "convicts"}
    rows = [
        same | {"provider": name, "standing": text, "is_set_aside": False}
        for name, text in standings
        if json.loads(text)["ledger"]["distance"]["raised_at"] is not None
    ]
    op.bulk_insert(judgements, rows)
