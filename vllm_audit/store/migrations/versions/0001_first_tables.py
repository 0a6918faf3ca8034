# SPDX-License-Identifier: Apache-2.0
"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "0001", None


def upgrade() -> None:
    op.create_table(
        "providers",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("standing", sa.Text, nullable=False),
    )
    op.create_table(
        "offers",
        sa.Column("provider", sa.Text, primary_key=True),
        sa.Column("subject", sa.Text, primary_key=True),
        sa.Column("offer", sa.Text, nullable=False),
    )
    op.create_table(
        "answers",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("provider", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("due_at", sa.Double),
        sa.Column("attempts", sa.Integer, nullable=False, server_default="0"),
        sa.Column("number", sa.BigInteger),
        sa.Column("verdict", sa.Text),
        sa.Column("reason", sa.Text),
        sa.Column("log10_total", sa.Double),
        sa.Index("answers_due", "due_at"),
        sa.Index("answers_in_order", "provider", "number"),
        sa.Index("answers_by_verdict", "provider", "verdict", "number"),
    )
    op.create_table(
        "contents",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("sample", sa.LargeBinary, nullable=False),
        sa.Column("result", sa.LargeBinary),
        sa.Column("honest_at", sa.Double),
        sa.Index("contents_by_age", "honest_at"),
    )
    op.create_table("seen", sa.Column("key", sa.LargeBinary, primary_key=True))
    op.create_table(
        "counters",
        sa.Column("provider", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("value", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "notices",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("due_at", sa.Double, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
    )
