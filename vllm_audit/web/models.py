# SPDX-License-Identifier: Apache-2.0
"""Each model of a provider, apart. One that fits says nothing for another."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from vllm_audit.standing.error_history import ErrorHistory
from vllm_audit.standing.provider import COVERED
from vllm_audit.standing.summary import Summary
from vllm_audit.standing.traffic_classes import TrafficClass
from vllm_audit.store.listing import VERDICTS
from vllm_audit.store.schema import REFUSED
from vllm_audit.store.search_index import listed_name

_LABELS = {
    "fraud": "answers failed",
    "replaced": "swapped",
    "suspect": "in doubt",
    "uncleared": "not cleared",
    "unchecked": "too little checked",
    "ok": "fits",
}


class ModelRow(NamedTuple):
    name: str
    state: str
    checked_at: float | None
    """When the latest answer that has a verdict was given."""
    errors: ErrorHistory | None

    @property
    def label(self) -> str:
        return _LABELS[self.state]


def worst_answer(summary: Summary, last_verdicts: Iterable[Any]) -> Any:
    """The latest with the gravest verdict, unless all are honest."""
    rows = [r for r in _of_this_ledger(summary, last_verdicts) if r.verdict != "honest"]
    rows.sort(key=lambda row: (VERDICTS.index(row.verdict), -row.created_at))
    return rows[0] if rows else None


def models_of(summary: Summary, last_verdicts: Iterable[Any]) -> list[ModelRow]:
    """The gravest first. A model whose answers reach no track is listed too."""
    tracks: dict[str, list[TrafficClass]] = defaultdict(list)
    verdicts: dict[str, dict[str, float]] = defaultdict(dict)
    for track in summary.standing.tracks:
        tracks[listed_name(track.model)].append(track)
    for row in _of_this_ledger(summary, last_verdicts):
        verdicts[row.model_name][row.verdict] = row.created_at
    errors = {listed_name(name): own for name, own in summary.standing.errors.items()}
    models = []
    for name in sorted({*tracks, *verdicts}):
        times = [track.checked_at for track in tracks[name]]
        times += (at for verdict, at in verdicts[name].items() if verdict != REFUSED)
        own = errors.get(name)
        state = _state(summary, tracks[name], own, "fraud" in verdicts[name])
        models.append(ModelRow(name, state, max(times, default=0) or None, own))
    return sorted(models, key=lambda model: list(_LABELS).index(model.state))


def _of_this_ledger(summary: Summary, rows: Iterable[Any]) -> list[Any]:
    earlier = summary.standing.earlier
    return [row for row in rows if row.verdict == REFUSED or row.number > earlier]


def _state(
    summary: Summary,
    tracks: list[TrafficClass],
    errors: ErrorHistory | None,
    has_failed: bool,
) -> str:
    if has_failed and summary.state in ("fraud", "suspect"):
        return "fraud" if summary.state == "fraud" else "suspect"
    lineup = summary.standing.ledger.lineup
    near = [
        lineup[name] for track in tracks for name in track.suspects if name in lineup
    ]
    if summary.state == "fraud" and any(likeness.convicts for likeness in near):
        return "replaced"
    is_odd = any(likeness.is_doubtful for likeness in near) or errors and errors.oddity
    if is_odd or any(track.doubt for track in tracks):
        return "suspect"
    fitting = sum(track.weight for track in tracks if track.is_ok)
    is_covered = fitting and fitting >= COVERED * sum(t.weight for t in tracks)
    if is_covered:
        return "ok"
    return "uncleared" if tracks and summary.standing.is_accused else "unchecked"
