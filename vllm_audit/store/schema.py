# SPDX-License-Identifier: Apache-2.0
"""The tables. A change here needs a migration, and a new REVISION."""

import sqlalchemy as sa

REVISION = "0001"

metadata = sa.MetaData()

providers = sa.Table(
    "providers",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("standing", sa.Text, nullable=False),
)
offers = sa.Table(
    "offers",
    metadata,
    sa.Column("provider", sa.Text, primary_key=True),
    sa.Column("subject", sa.Text, primary_key=True),
    sa.Column("offer", sa.Text, nullable=False),
)
answers = sa.Table(
    "answers",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("provider", sa.Text, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("due_at", sa.Double),  # Null once it has left the queue.
    sa.Column("attempts", sa.Integer, nullable=False, server_default="0"),
    sa.Column("number", sa.BigInteger),  # Among its provider's verdicts, from 1.
    sa.Column("verdict", sa.Text),
    sa.Column("reason", sa.Text),
    sa.Column("log10_total", sa.Double),  # The provider's evidence after it.
    sa.Index("answers_due", "due_at"),
    sa.Index("answers_in_order", "provider", "number"),
    sa.Index("answers_by_verdict", "provider", "verdict", "number"),
)
# Prompts and answers are here alone.
contents = sa.Table(
    "contents",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("sample", sa.LargeBinary, nullable=False),
    sa.Column("result", sa.LargeBinary),
    sa.Column("honest_at", sa.Double),
    sa.Index("contents_by_age", "honest_at"),
)
# Which random numbers have reached which alarm of which provider.
seen = sa.Table("seen", metadata, sa.Column("key", sa.LargeBinary, primary_key=True))
counters = sa.Table(
    "counters",
    metadata,
    sa.Column("provider", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("value", sa.BigInteger, nullable=False),
)
# Changes of state that the webhook has not had yet.
notices = sa.Table(
    "notices",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("due_at", sa.Double, nullable=False),
    sa.Column("body", sa.Text, nullable=False),
)
