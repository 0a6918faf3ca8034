# SPDX-License-Identifier: Apache-2.0
"""Which of a ledger's answers go in its bundle."""

from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from vllm_audit.answers.audited import AuditedAnswer, short_name
from vllm_audit.answers.transcript import Transcript
from vllm_audit.bundle.answer import BundledAnswer
from vllm_audit.bundle.archive import MOST_ANSWERS
from vllm_audit.store.cases import LedgerChange, log10_totals
from vllm_audit.store.database import Database
from vllm_audit.store.dismissals import NumberedLedger
from vllm_audit.store.schema import REFUSED, answers, contents
from vllm_audit.store.standings import find_answer

_MOST_WEIGHED, _MOST_FRAUDS, _MOST_OTHERS = 20_000, 10, 25
_KEPT = answers.join(contents, answers.c.id == contents.c.id)


def select_answers(tx: sa.Connection, name: str, ledger: NumberedLedger) -> list[str]:
    """The case, and the first answers that are `fraud` alone. With no conviction to
    show, also the latest others. Their ids, in the order of their verdicts."""
    row, standing = answers.c, ledger.standing
    own = (
        sa.select(row.number, row.id, contents.c.entry)
        .select_from(_KEPT)
        .where(row.provider == name, row.verdict != REFUSED)
        .where(row.number.between(standing.earlier + 1, standing.last_number))
    )
    latest = own.order_by(row.number.desc())
    frauds = own.where(row.verdict == "fraud").order_by(row.number).limit(_MOST_FRAUDS)
    found, case = tx.execute(frauds).all(), []
    if ledger.case_to:
        is_in_case = row.number.between(ledger.case_from, ledger.case_to)
        case = list(tx.execute(latest.where(is_in_case).limit(_MOST_WEIGHED)))
    if ledger.state != "fraud" or not case:
        for verdict in "inconclusive", "honest":
            others = latest.where(row.verdict == verdict).limit(_MOST_OTHERS)
            found = [*found, *tx.execute(others)]
    case.sort(key=lambda each: -_rise(each.entry))
    chosen = {each.id: each.number for each in [*found, *case]}
    return sorted(list(chosen)[:MOST_ANSWERS], key=chosen.__getitem__)


def _rise(text: str | None) -> float:
    if text is None:
        return 0
    entry = LedgerChange.model_validate_json(text)
    before, after = log10_totals(entry.before), log10_totals(entry.after)
    return max(total - before.get(name, 0) for name, total in after.items())


def read_bundled_answer(db: Database, answer_id: str) -> BundledAnswer | None:
    """None if it has just been dropped, or queued again."""
    row, sample, result = find_answer(db, answer_id) or (None, None, None)
    if row is None or sample is None or result is None:
        return None
    recordings: list[Any] = []
    for choice in result.choices or [result]:
        recordings.append(choice.recording)
        choice.recording = None
    record = {
        "id": answer_id,
        "executor": sample.provider,
        "time": timestamp(row.created_at),
        "request_ids": _request_ids(sample),
        "route": short_name(sample.route),
        **sample.body(),
    }
    entry = row.entry and LedgerChange.model_validate_json(row.entry)
    return BundledAnswer(
        record, row.number, result, entry, recordings if all(recordings) else None
    )


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _request_ids(sample: AuditedAnswer) -> list[str]:
    """Those by which the provider can find it in its own logs."""
    own = Transcript.of(sample).response_id or None
    found = sample.request_id, own, sample.request.get("inference_id")
    return list(dict.fromkeys(each[:200] for each in found if isinstance(each, str)))
