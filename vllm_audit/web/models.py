# SPDX-License-Identifier: Apache-2.0
"""Each model of a provider, apart. One that fits says nothing for another."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from vllm_audit.standing.summary import Summary
from vllm_audit.store.listing import VERDICTS
from vllm_audit.store.schema import REFUSED
from vllm_audit.store.search_index import listed_name
from vllm_verify.evidence.error_meter import Estimate
from vllm_verify.evidence.model_record import ModelRecord

_LABELS = {
    "fraud": "answers failed",
    "replaced": "swapped",
    "suspect": "in doubt",
    "uncleared": "not shown to fit",
    "unchecked": "too little checked",
    "ok": "fits",
}


class ModelRow(NamedTuple):
    name: str
    state: str
    checked_at: float | None
    """When the latest answer that has a verdict was given."""
    error: Estimate | None = None
    peers_error: Estimate | None = None
    name_in_ledger: str | None = None

    @property
    def label(self) -> str:
        return _LABELS[self.state]


def worst_answer(summary: Summary, last_verdicts: Iterable[Any]) -> Any:
    """The latest with the gravest verdict, unless all are honest."""
    rows = [r for r in _of_this_ledger(summary, last_verdicts) if r.verdict != "honest"]
    rows.sort(key=lambda row: (VERDICTS.index(row.verdict), -row.created_at))
    return rows[0] if rows else None


def models_of(summary: Summary, last_verdicts: Iterable[Any]) -> list[ModelRow]:
    """The gravest first. A model whose error was not measured is listed too."""
    records = summary.standing.ledger.models
    names = {listed_name(name): name for name in records}
    verdicts: dict[str, dict[str, float]] = defaultdict(dict)
    for row in _of_this_ledger(summary, last_verdicts):
        verdicts[row.model_name][row.verdict] = row.created_at
    models = []
    for name in sorted({*names, *verdicts}):
        record = records[names[name]] if name in names else None
        times = [at for verdict, at in verdicts[name].items() if verdict != REFUSED]
        at = max([*times, record.checked_at if record else 0]) or None
        row = ModelRow(name, _state(summary, record, "fraud" in verdicts[name]), at)
        if record:
            peers = summary.peers_error(names[name])
            row = row._replace(
                error=record.error, peers_error=peers, name_in_ledger=names[name]
            )
        models.append(row)
    return sorted(models, key=lambda model: list(_LABELS).index(model.state))


def _of_this_ledger(summary: Summary, rows: Iterable[Any]) -> list[Any]:
    earlier = summary.standing.earlier
    return [row for row in rows if row.verdict == REFUSED or row.number > earlier]


def _state(summary: Summary, record: ModelRecord | None, has_failed: bool) -> str:
    if has_failed and summary.state in ("fraud", "suspect"):
        return "fraud" if summary.state == "fraud" else "suspect"
    if record is None:
        return "unchecked"
    ledger = summary.standing.ledger
    near = [ledger.lineup[name] for name in record.suspects if name in ledger.lineup]
    if summary.state == "fraud" and any(likeness.convicts for likeness in near):
        return "replaced"
    if record.accused_by or any(likeness.is_doubtful for likeness in near):
        return "suspect"
    if ledger.is_ok(record):
        return "ok"
    return "uncleared" if ledger.is_accused else "unchecked"
