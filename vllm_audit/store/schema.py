# SPDX-License-Identifier: Apache-2.0
"""The tables. A change here needs a migration, and a new REVISION."""

import sqlalchemy as sa

REVISION = "0005"
# In place of a verdict, for an answer whose request no validator takes.
REFUSED = "refused"

metadata = sa.MetaData()
_LISTED, _IS_NAMED = ("verdict", "created_at"), "model_name IS NOT NULL"


def _sparse_index(name: str, *columns: str) -> sa.Index:
    """Of the few rows in which the last column is set."""
    return _index_where(f"{columns[-1]} IS NOT NULL", name, *columns)


def _index_where(condition: str, name: str, *columns: str) -> sa.Index:
    only = sa.text(condition)
    return sa.Index(name, *columns, sqlite_where=only, postgresql_where=only)


providers = sa.Table(
    "providers",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("standing", sa.Text, nullable=False),
    sa.Column("notified", sa.Text),  # The state in its last notice.
    # Verdicts up to this number have been weighed against `keep_verdicts`.
    sa.Column("trimmed_to", sa.BigInteger, nullable=False, server_default="0"),
    # The numbers of the first and the last verdict of the case against it.
    sa.Column("case_from", sa.BigInteger),
    sa.Column("case_to", sa.BigInteger),
)
# A provider's earlier ledgers.
dismissals = sa.Table(
    "dismissals",
    metadata,
    sa.Column("provider", sa.Text, primary_key=True),
    sa.Column("ledger", sa.Integer, primary_key=True),
    sa.Column("shown", sa.Text, nullable=False),  # Its entry in `history`.
    sa.Column("standing", sa.Text, nullable=False),
    sa.Column("case_from", sa.BigInteger),
    sa.Column("case_to", sa.BigInteger),
)
# What one validator alone has found of one provider.
judgements = sa.Table(
    "judgements",
    metadata,
    sa.Column("provider", sa.Text, primary_key=True),
    sa.Column("validator", sa.Text, primary_key=True),
    sa.Column("profile", sa.Text, primary_key=True),
    sa.Column("standing", sa.Text, nullable=False),
    sa.Column("opinion", sa.Text),
    sa.Column("is_set_aside", sa.Boolean, nullable=False),
)
validators = sa.Table(
    "validators",
    metadata,
    sa.Column("address", sa.Text, primary_key=True),
    sa.Column("health", sa.Text, nullable=False),
)
# The tokens bought from each reference, on each day.
spending = sa.Table(
    "spending",
    metadata,
    sa.Column("reference", sa.Text, primary_key=True),
    sa.Column("day", sa.Text, primary_key=True),
    sa.Column("tokens", sa.BigInteger, nullable=False),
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
    sa.Column("number", sa.BigInteger),  # Among its provider's verdicts, or refusals.
    sa.Column("verdict", sa.Text),
    sa.Column("reason", sa.Text),
    sa.Column("log10_total", sa.Double),  # The provider's evidence after it.
    sa.Column("validator", sa.Text),  # The address that gave the verdict.
    sa.Column("trouble", sa.Text),  # Why its last try gave none.
    sa.Column("owner", sa.Text),  # The run of `import` or `probe` that waits for it.
    sa.Column("model", sa.Text),  # Earlier releases kept a hash of the name here.
    sa.Column("size", sa.BigInteger),  # Of its contents, if it waits or is evidence.
    sa.Column("is_unpooled", sa.Boolean),  # It was picked for its first verdict.
    sa.Column("model_name", sa.Text),  # The request's, or empty if it names none.
    sa.Index("answers_due", "due_at"),
    _sparse_index("answers_by_attempts", "attempts", "due_at"),
    _sparse_index("answers_by_owner", "owner", "due_at"),
    _sparse_index("answers_by_size", "provider", "size"),
    sa.Index("answers_in_order", "provider", "number"),
    sa.Index("answers_by_verdict", "provider", "verdict", "number"),
    sa.Index("answers_listed", *_LISTED),
    sa.Index("answers_listed_by_provider", "provider", *_LISTED),
    _index_where(_IS_NAMED, "answers_listed_by_model", "model_name", *_LISTED),
    _index_where(
        f"{_IS_NAMED} AND verdict IS NOT NULL",
        *("answers_listed_by_both", "provider", "model_name", *_LISTED),
    ),
)
# Prompts and answers are here and in `search` alone.
contents = sa.Table(
    "contents",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("sample", sa.LargeBinary, nullable=False),
    sa.Column("result", sa.LargeBinary),
    sa.Column("honest_at", sa.Double),
    sa.Column("drop_at", sa.Double),  # As its `import` or `probe` was told.
    sa.Column("entry", sa.Text),  # What its verdict did to the ledger.
    sa.Index("contents_by_age", "honest_at"),
    _sparse_index("contents_to_drop", "drop_at"),
)
search = sa.Table(
    "search",
    metadata,
    sa.Column("id", sa.ForeignKey(contents.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("preview", sa.Text),
    sa.Column("words", sa.Text),  # Null until its contents have been read.
    sa.Index("search_by_time", "created_at", "id"),
    _index_where("words IS NULL", "search_unread", "created_at"),
)
# Which random numbers have reached which alarm of which provider.
seen = sa.Table(
    "seen",
    metadata,
    sa.Column("key", sa.LargeBinary, primary_key=True),
    sa.Column("provider", sa.Text),
    sa.Column("number", sa.BigInteger),  # Of the last verdict that had it.
    sa.Index("seen_in_order", "provider", "number"),
)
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
    sa.Column("owner", sa.Text),
)
