# SPDX-License-Identifier: Apache-2.0
"""How the other providers of a model fare. Each figure is sorted once, for all."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property

from vllm_audit.standing.billing_findings import ProviderFinding
from vllm_audit.standing.provider import Standing
from vllm_verify.evidence.error_meter import Estimate


class _Table:
    """A row of figures for each provider. One that a row lacks is 0."""

    def __init__(self) -> None:
        self.rows: dict[str, Mapping[str, float]] = {}
        self._sorted: dict[str, list[float]] = {}

    def count(self, without: str) -> int:
        return len(self.rows) - (without in self.rows)

    def middle_two(self, figure: str, without: str) -> list[float]:
        if figure not in self._sorted:
            self._sorted[figure] = sorted(r.get(figure, 0) for r in self.rows.values())
        column, count = self._sorted[figure], self.count(without)
        own = self.rows.get(without)
        gap = count if own is None else bisect_left(column, own.get(figure, 0))
        return [column[i + (i >= gap)] for i in ((count - 1) // 2, count // 2)]


class Peers:
    """A model has the validators' name here, which its providers share."""

    def __init__(self, standings: Mapping[str, Standing]) -> None:
        self._standings = standings
        self._findings: dict[tuple[str, str], _Table] = {}

    @cached_property
    def _errors(self) -> dict[str, _Table]:
        tables = defaultdict[str, _Table](_Table)
        for name, standing in self._standings.items():
            for model, error in standing.honest_errors.items():
                tables[model].rows[name] = error._asdict()
        return tables

    def errors(self, model: str, without: str) -> dict[str, Estimate]:
        """Of the providers that are ok on it."""
        rows = self._errors[model].rows
        return {name: Estimate(**rows[name]) for name in rows if name != without}

    def median_error(self, model: str, without: str) -> Estimate | None:
        if not (table := self._errors[model]).count(without):
            return None
        pairs = (table.middle_two(figure, without) for figure in Estimate._fields)
        return Estimate(*(round(sum(pair) / 2, 3) for pair in pairs))

    def beside(self, finding: ProviderFinding, without: str) -> ProviderFinding:
        """The finding, with the lower median of the others' figures."""
        table = self._table_of(finding.model or "", finding.kind)
        if not (count := table.count(without)):
            return finding
        size, rate = (table.middle_two(n, without)[0] for n in ("size", "rate"))
        causes = {n: table.middle_two(f"of {n}", without)[0] for n in finding.causes}
        peers = {"providers": count, "size": size, "rate": rate, "causes": causes}
        return finding._replace(peers=peers)

    def _table_of(self, model: str, kind: str) -> _Table:
        if (model, kind) not in self._findings:
            self._findings[model, kind] = table = _Table()
            for name, standing in self._standings.items():
                for findings in standing.passing, standing.scored:  # The last counts.
                    if tally := findings.models.get(model, {}).get(kind):
                        size, rate, causes = tally.figures(kind)
                        rates = {f"of {n}": own for n, own in causes.items()}
                        table.rows[name] = {"size": size, "rate": rate, **rates}
        return self._findings[model, kind]
