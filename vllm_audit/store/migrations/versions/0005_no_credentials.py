# SPDX-License-Identifier: Apache-2.0
"""Removes the keys that were stored with the bodies of requests."""

import json
import zlib

import sqlalchemy as sa
from alembic import op

from vllm_audit.answers.credentials import without_keys

revision, down_revision = "0005", "0004"


def upgrade() -> None:
    tx = op.get_bind()
    contents = sa.table(
        "contents", sa.column("id"), sa.column("sample", sa.LargeBinary)
    )
    # They are read again: without the keys, and with the providers' request ids.
    tx.execute(sa.text("UPDATE search SET words = NULL"))
    page, last = sa.select(contents).order_by(contents.c.id).limit(100), ""
    while rows := tx.execute(page.where(contents.c.id > last)).all():
        for last, packed in rows:
            fields = json.loads(zlib.decompress(packed))
            request, response = without_keys(fields["request"], fields["response"])
            if request != fields["request"]:
                text = json.dumps(fields | {"request": request, "response": response})
                own = contents.update().where(contents.c.id == last)
                tx.execute(own.values(sample=zlib.compress(text.encode(), 1)))
