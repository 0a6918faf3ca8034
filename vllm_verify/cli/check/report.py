# SPDX-License-Identifier: Apache-2.0
"""Writes the HTML report. Answers wait in temporary files, not in memory."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from markupsafe import Markup

from vllm_verify.cli.check import listing
from vllm_verify.cli.check.histogram import EVIDENCE_EDGES, SCORE_EDGES, Histogram
from vllm_verify.cli.check.tally import Tally
from vllm_verify.cli.files import replacing
from vllm_verify.cli.outcomes import Checked, Outcome
from vllm_verify.display.html import templates_in
from vllm_verify.display.shading import Shown, by_scores
from vllm_verify.result import ValidationResponse
from vllm_verify.saved.text import display_name
from vllm_verify.verdicts import CheckFailed, Draw, Verdict
from vllm_verify.wire.bare import read_bare_answer
from vllm_verify.wire.request import Job

_ERROR = "error"
_SECTIONS = (Verdict.FRAUD, Verdict.INCONCLUSIVE, _ERROR, Verdict.HONEST)
_OPEN_PER_SECTION = 3


ShowReplay = Callable[[Job, ValidationResponse], Shown]


class Report:
    def __init__(self, path: Path, limit: int, show_replay: ShowReplay | None) -> None:
        self._path, self._limit, self._show_replay = path, limit, show_replay
        self._templates = templates_in(Path(__file__).parent / "templates")
        self._spools = {
            section: tempfile.TemporaryFile("w+", encoding="utf-8")  # noqa: SIM115
            for section in _SECTIONS
        }
        self._spool_error: OSError | None = None
        self._counts: Counter[str] = Counter()
        self._shadings: set[str] = set()
        self._policies: set[str] = set()
        self._histograms = {
            "log10_evidence": Histogram("log10 evidence", EVIDENCE_EDGES, 1),
            "draw_gap": Histogram("Draw gap", SCORE_EDGES, 3),
            "total_variation": Histogram("Total variation", SCORE_EDGES, 3),
            "support_error": Histogram("Support error", SCORE_EDGES, 3),
            "mae": Histogram("MAE (decides nothing)", SCORE_EDGES, 3),
        }

    def close(self) -> None:
        for spool in self._spools.values():
            with suppress(OSError):  # Nobody will read what it fails to flush.
                spool.close()

    def add(self, outcome: Outcome) -> None:
        section = outcome.result.verdict if isinstance(outcome, Checked) else _ERROR
        self._counts[section] += 1
        if isinstance(outcome, Checked) and (distance := outcome.result.distance):
            self._policies.add(distance.policy)
            for name, histogram in self._histograms.items():
                if (value := getattr(distance, name)) is not None:
                    histogram.add(value, outcome.result.verdict)
        if self._spool_error or self._counts[section] > self._limit:
            return
        if isinstance(outcome, Checked):
            parts = self._templates.get_template("answer.html").generate(
                record=outcome.record,
                result=outcome.result,
                label=listing.label_of(outcome.record.job),
                is_open=self._counts[section] <= _OPEN_PER_SECTION,
                **self._content(outcome),
            )
        else:
            parts = self._templates.get_template("error.html").generate(failure=outcome)
        try:
            self._spools[section].writelines(parts)
        except OSError as error:
            self._spool_error = error  # The run goes on, and `write` raises this.
            self.close()

    def write(self, tally: Tally, paths: Sequence[str], server: str | None) -> None:
        if self._spool_error:
            raise self._spool_error
        parts = self._templates.get_template("page.html").generate(
            tally=tally,
            listing=listing,
            verdicts=list(Verdict),
            files=[display_name(path) for path in paths],
            server=server,
            written=datetime.now(UTC),
            policies=sorted(self._policies),
            histograms=[h for h in self._histograms.values() if h.peak],
            shadings=self._shadings,
            limit=self._limit,
            sections=[
                (section, self._counts[section], self._spooled(section))
                for section in _SECTIONS
                if self._counts[section]
            ],
        )
        with replacing(self._path) as file:
            file.writelines(part.encode() for part in parts)

    def _content(self, checked: Checked) -> dict[str, Any]:
        try:
            job, result = checked.choice()
            if job.draw is Draw.CONTRACT and self._show_replay:
                shown = self._show_replay(job, result)
            else:
                answer = read_bare_answer(job.response)
                length = answer.usage and answer.usage[1]
                shown = Shown(answer.message, length, iter(()))
        except CheckFailed:
            return {"message": None}
        is_spelled_out = False
        if result.distance and (scores := result.distance.positions):
            shown = Shown(shown.message, shown.length, by_scores(dict(scores)))
            # Token by token, a character that spans two tokens is lost.
            is_spelled_out = shown.message.content in "".join(scores.text)
        self._shadings.add(shown.kind)
        is_redundant = is_spelled_out and result.text_checked
        return shown._asdict() | {"shows_delivered": not is_redundant}

    def _spooled(self, section: str) -> Iterator[Markup]:
        """What `add` has rendered, and so already escaped."""
        spool = self._spools[section]
        spool.seek(0)
        while html := spool.read(2**16):
            yield Markup(html)
