# SPDX-License-Identifier: Apache-2.0
"""Alembic runs this, inside the transaction that `Database` has begun."""

from alembic import context

context.configure(context.config.attributes["connection"])
context.run_migrations()
