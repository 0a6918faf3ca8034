# SPDX-License-Identifier: Apache-2.0
"""What the page needs to filter the answers and to search their words."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "0004", "0003"


def upgrade() -> None:
    op.add_column("answers", sa.Column("model_name", sa.Text))
    own = sa.ForeignKey("contents.id", ondelete="CASCADE")
    op.create_table(
        "search",
        sa.Column("id", sa.Text, own, primary_key=True),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("preview", sa.Text),
        sa.Column("words", sa.Text),
    )
    op.execute(
        "INSERT INTO search (id, created_at) SELECT id, created_at "
        "FROM contents JOIN answers USING (id) ORDER BY created_at"
    )
    op.create_index("search_by_time", "search", ["created_at", "id"])
    _create_index("search_unread", "search", ["created_at"], "words IS NULL")

    listed, is_named = ["verdict", "created_at"], "model_name IS NOT NULL"
    op.create_index("answers_listed", "answers", listed)
    op.create_index("answers_listed_by_provider", "answers", ["provider", *listed])
    _create_index(
        "answers_listed_by_model", "answers", ["model_name", *listed], is_named
    )
    _create_index(
        "answers_listed_by_both",
        "answers",
        ["provider", "model_name", *listed],
        f"{is_named} AND verdict IS NOT NULL",
    )


def _create_index(name: str, table: str, columns: list[str], where: str) -> None:
    only = sa.text(where)
    op.create_index(name, table, columns, sqlite_where=only, postgresql_where=only)
