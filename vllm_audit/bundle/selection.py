# SPDX-License-Identifier: Apache-2.0
"""Which of a ledger's answers go in its bundle, and in what form."""

import re
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from vllm_audit.answers.audited import AuditedAnswer, short_name
from vllm_audit.answers.transcript import Transcript
from vllm_audit.bundle.answer import BundledAnswer, Json, choices_of
from vllm_audit.bundle.archive import MOST_ANSWERS
from vllm_audit.store.cases import LedgerChange, log10_totals
from vllm_audit.store.database import Database
from vllm_audit.store.dismissals import NumberedLedger
from vllm_audit.store.schema import REFUSED, answers, contents
from vllm_audit.store.standings import StoredAnswer, find_answer
from vllm_verify.policies.chosen import as_choice, read_choice
from vllm_verify.references.own_prompts import is_own_request
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import Fault

_MOST_WEIGHED, _MOST_FRAUDS, _MOST_UNDECIDED, _MOST_LATEST = 20_000, 10, 25, 200
_KEPT = answers.join(contents, answers.c.id == contents.c.id)
ADDRESS = re.compile(r"( at)? https?://[^\s,]+")
_WITHHELD = "The sender's own server had a problem."


def select_answers(tx: sa.Connection, name: str, ledger: NumberedLedger) -> list[str]:
    """The case, and the first answers that are `fraud` alone. With no conviction to
    show, also the latest others. Their ids, in the order of their verdicts."""
    row = answers.c
    own = sa.select(row.number, row.id, contents.c.entry).select_from(_KEPT)
    own = own.where(*_of_ledger(name, ledger))
    latest = own.order_by(row.number.desc())
    frauds = own.where(row.verdict == "fraud").order_by(row.number).limit(_MOST_FRAUDS)
    found, case = list(tx.execute(frauds)), []
    if ledger.case_to:
        is_in_case = row.number.between(ledger.case_from, ledger.case_to)
        case = list(tx.execute(latest.where(is_in_case).limit(_MOST_WEIGHED)))
    if ledger.state != "fraud" or not case:
        undecided = latest.where(row.verdict == "inconclusive").limit(_MOST_UNDECIDED)
        found += [*tx.execute(undecided), *tx.execute(latest.limit(_MOST_LATEST))]
        examples = [each for own in ledger.standing.findings for each in own.examples]
        found += tx.execute(own.where(row.id.in_(examples)))
    case.sort(key=lambda each: -_rise(each.entry))
    chosen = {each.id: each.number for each in [*found, *case]}
    return sorted(list(chosen)[:MOST_ANSWERS], key=chosen.__getitem__)


def select_own_prompts(db: Database, name: str, ledger: NumberedLedger) -> list[str]:
    """Since the last answer whose text is gone. Before it, only the worst are kept."""
    row, chosen = answers.c, list[str]()
    query = sa.select(row.id).where(*_of_ledger(name, ledger))
    with db.reading() as tx:
        ids = tx.scalars(query.order_by(row.number.desc()).limit(_MOST_WEIGHED)).all()
    for answer_id in ids:
        stored = find_answer(db, answer_id)
        if not (stored and stored.sample) or len(chosen) == MOST_ANSWERS:
            break
        if is_own_request(stored.sample.request):
            chosen.append(answer_id)
    return chosen[::-1]


def _of_ledger(name: str, ledger: NumberedLedger) -> list[sa.ColumnElement[bool]]:
    row, standing = answers.c, ledger.standing
    is_its = row.number.between(standing.earlier + 1, standing.last_number)
    return [row.provider == name, row.verdict != REFUSED, is_its]


def _rise(text: str | None) -> float:
    if text is None:
        return 0
    entry = LedgerChange.model_validate_json(text)
    before, after = log10_totals(entry.before), log10_totals(entry.after)
    return max(total - before.get(name, 0) for name, total in after.items())


def saved_record(stored: StoredAnswer) -> Json:
    """As `check` takes it, with the policy that it was judged under."""
    assert stored.sample
    record = stored.sample.body() | {"executor": stored.sample.provider}
    if recording := stored.result and choices_of(stored.result)[0].recording:
        record["policy"] = as_choice(read_choice(recording["policy"]))
    return record


def read_bundled_answer(db: Database, answer_id: str) -> BundledAnswer | None:
    """None if it has just been dropped, or queued again."""
    if (stored := find_answer(db, answer_id)) is None:
        return None
    row, sample, result = stored
    if sample is None or result is None:
        return None
    record = {
        "id": answer_id,
        "time": timestamp(row.created_at),
        "request_ids": _request_ids(sample),
        "route": short_name(sample.route),
        **saved_record(stored),
    }
    recordings: list[Any] = []
    for choice in choices_of(result):
        recordings.append(choice.recording)
        choice.recording = None
    entry = row.entry and LedgerChange.model_validate_json(row.entry)
    _withhold_problems(result, entry, recordings)
    return BundledAnswer(
        record, row.number, result, entry, recordings if all(recordings) else None
    )


def _withhold_problems(
    result: ValidationResponse, entry: LedgerChange | None, recordings: list[Any]
) -> None:
    """What went wrong with one of the sender's servers may name it, in any form."""
    compared: list[Any] = []
    for each in result, *(result.choices or ()):
        compared += each.lineup
        if each.detail:
            is_own = each.fault is Fault.VALIDATOR
            each.detail = _WITHHELD if is_own else ADDRESS.sub("", each.detail)
    for ledger in (entry.before, entry.after) if entry else ():
        compared += ledger.lineup.values()
    for each in compared:
        each.problem = each.problem and _WITHHELD
    for recording in filter(None, recordings):
        for log in recording, recording.get("lineup") or {}:
            for call in log.get("calls", ()):
                if "raised" in call:
                    call["raised"][1] = _WITHHELD


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _request_ids(sample: AuditedAnswer) -> list[str]:
    """Those by which the provider can find it in its own logs."""
    own = Transcript.of(sample).response_id or None
    found = sample.request_id, own, sample.request.get("inference_id")
    return list(dict.fromkeys(each[:200] for each in found if isinstance(each, str)))
