# SPDX-License-Identifier: Apache-2.0
"""Which verdicts make the case against a provider, and its dismissed ledgers."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "0003", "0002"


def upgrade() -> None:
    for table, name, kind in (
        ("providers", "case_from", sa.BigInteger),
        ("providers", "case_to", sa.BigInteger),
        ("answers", "is_unpooled", sa.Boolean),
        ("contents", "entry", sa.Text),
    ):
        op.add_column(table, sa.Column(name, kind))
    op.create_table(
        "dismissals",
        sa.Column("provider", sa.Text, primary_key=True),
        sa.Column("ledger", sa.Integer, primary_key=True),
        sa.Column("shown", sa.Text, nullable=False),
        sa.Column("standing", sa.Text, nullable=False),
        sa.Column("case_from", sa.BigInteger),
        sa.Column("case_to", sa.BigInteger),
    )
