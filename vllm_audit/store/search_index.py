# SPDX-License-Identifier: Apache-2.0
"""Keeps the words of each stored answer for search, away from the gateway's path.

They are plain rows and no full-text index, which would hold words after their answer
has been dropped.
"""

from collections.abc import Iterator

import sqlalchemy as sa

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.answers.transcript import Transcript, as_text
from vllm_audit.store.database import Database, update_row
from vllm_audit.store.schema import answers, contents, search
from vllm_verify.display.text import printable
from vllm_verify.evidence.ledger import name_in_ledger

_MOST_CHARACTERS, _LONGEST_WORD, _PREVIEW = 16_000, 2_000, 160
_BATCH = 50
IS_UNREAD = search.c.words.is_(None)
_UNREAD = (
    sa.select(search.c.id)
    .where(IS_UNREAD)
    .order_by(search.c.created_at.desc())
    .limit(_BATCH)
)
_STORED = sa.select(contents.c.sample, answers.c.model_name).where(
    contents.c.id == sa.bindparam("id"), answers.c.id == contents.c.id
)


def words_of(text: str) -> list[str]:
    """Each once, and in a form that both databases can hold."""
    return [printable(word) for word in dict.fromkeys(text.casefold().split())]


def listed_name(model: object) -> str:
    return printable(name_in_ledger(model))


def index_new_answers(db: Database) -> bool:
    """Whether there may be more to read."""
    with db.reading() as tx:
        ids = tx.scalars(_UNREAD).all()
    for answer_id in ids:
        with db.reading() as tx:
            stored = tx.execute(_STORED, {"id": answer_id}).first()
        if stored:
            _keep_words(db, answer_id, *stored)
    return len(ids) == _BATCH


def _keep_words(db: Database, answer_id: str, packed: bytes, model: str | None) -> None:
    transcript = Transcript.of(sample := AuditedAnswer.unpack(packed))
    words = words_of(" ".join(_texts(sample, transcript)))
    row = {
        "words": " ".join(word[:_LONGEST_WORD] for word in words)[:_MOST_CHARACTERS],
        "preview": printable(" ".join(transcript.question[:_PREVIEW].split())),
    }
    with db.writing() as tx:
        update_row(tx, search, answer_id, **row)
        if model is None:  # An earlier release did not store it.
            model = listed_name(sample.request.get("model"))
            update_row(tx, answers, answer_id, model_name=model)


def _texts(sample: AuditedAnswer, transcript: Transcript) -> Iterator[str]:
    """The most telling first, since the rest may not fit."""
    yield sample.request_id or ""
    yield transcript.response_id
    yield as_text(sample.request.get("inference_id"))
    said = *transcript.replies, *(turn.parts for turn in reversed(transcript.turns))
    for part in (part for parts in said for part in parts):
        if part.kind != "image":
            yield f"{part.name} {part.text[: 16 * _MOST_CHARACTERS]}"
    if not transcript.replies:
        yield as_text(sample.response)[:_MOST_CHARACTERS]
