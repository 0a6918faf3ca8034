# SPDX-License-Identifier: Apache-2.0
"""Adds up the answers of a bundle, and says how much of the finding they repeat."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from vllm_audit.bundle.answer import Basis, BundledAnswer
from vllm_audit.store.cases import UNCONTROLLED, log10_totals
from vllm_verify.display.text import counted
from vllm_verify.evidence.ledger import Ledger
from vllm_verify.verdicts import Draw, Reason

# Stage 1 has no tokenizer, so it cannot show the others.
_OF_STAGE_1 = Reason.REPLAY_MISMATCH, Reason.PARAMETER_MISMATCH, Reason.USAGE_MISMATCH
_BASES = {
    Basis.LISTS: "judged again in full, from the reference's recorded logprobs",
    Basis.SCORES: "weighed again, from the validator's recorded score for each token",
    Basis.REPLAY: "shown again to contradict itself, by the fork's Stage 1",
    Basis.STATED: "taken as the validator stated it",
}


@dataclass
class Row:
    """What is shown of an answer. It has none of the texts."""

    number: int
    time: str
    request_ids: list[str]
    model: Any
    tokens: int
    verdict: str
    reason: Reason | None
    detail: str | None
    digest: str | None
    basis: Basis
    is_proof: bool
    is_contract: bool
    log10_total: float | None

    @property
    def awaits_stage_1(self) -> bool:
        is_open = self.is_contract and self.basis is Basis.STATED
        return is_open and self.reason in _OF_STAGE_1


@dataclass
class Review:
    rows: list[Row] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    """As it was stated after the last answer."""
    log10_repeated: float = 0.0
    """The peak of the evidence, without any rise that was only stated."""
    resembles: str | None = None
    """The first suspect whose repeated evidence passed the bound."""
    _stated: dict[str, float] = field(default_factory=dict)
    _repeated: dict[str, float] = field(default_factory=dict)

    def add(self, answer: BundledAnswer, basis: Basis) -> None:
        if self.rows and answer.number <= self.rows[-1].number:
            raise ValueError("the answers are out of order")
        result, record, total = answer.result, answer.record, None
        if (entry := answer.entry) and not entry.is_left_out:
            self._move(entry.before, is_repeated=False)
            self._move(entry.after, is_repeated=basis is not Basis.STATED)
            total = max(self._stated.values())
        reports = (each.distance for each in result.choices or [result])
        self.rows.append(
            Row(
                number=answer.number,
                time=str(record["time"]),
                request_ids=list(record["request_ids"]),
                model=record["request"].get("model"),
                tokens=sum(len(r.positions.text) for r in reports if r and r.positions),
                verdict=result.verdict,
                reason=result.reason,
                detail=result.detail,
                digest=result.digest,
                basis=basis,
                is_proof=answer.is_proof,
                is_contract=record["draw"] == Draw.CONTRACT,
                log10_total=total,
            )
        )

    def _move(self, ledger: Ledger, is_repeated: bool) -> None:
        """What speaks for the provider counts whether or not it is repeated."""
        totals = log10_totals(ledger)
        for name, total in totals.items():
            rise = total - self._stated.get(name, 0)
            counted_rise = rise if is_repeated else min(rise, 0)
            self._repeated[name] = self._repeated.get(name, 0) + counted_rise
        self._stated, self.ledger = totals, ledger
        for name, total in self._repeated.items():
            if not name.startswith(UNCONTROLLED):
                self.log10_repeated = max(self.log10_repeated, total)
            if (suspect := name.partition(" ")[2]) and self._is_past(total):
                self.resembles = self.resembles or suspect

    def _is_past(self, log10_total: float) -> bool:
        return log10_total >= self.ledger.threshold - 1e-9

    @property
    def proofs(self) -> list[Row]:
        return [row for row in self.rows if row.is_proof]

    @property
    def log10_stated(self) -> float:
        return max(row.log10_total or 0 for row in self.rows)

    @property
    def repeats_fraud(self) -> bool:
        is_past = self._is_past(self.log10_repeated)
        return is_past or any(row.basis is not Basis.STATED for row in self.proofs)

    def what_is_repeated(self) -> list[str]:
        counts = Counter(row.basis for row in self.rows)
        found = [
            f"{counted(counts[basis], 'answer')}: {how}."
            for basis, how in _BASES.items()
            if counts[basis]
        ]
        if self.resembles:
            found.append(
                f"They are nearer to the suspect {self.resembles}, by its recorded "
                "logprobs. That honest answers would not be is taken as stated."
            )
        return found

    def what_is_not(self) -> list[str]:
        """Of a finding of fraud, where this review falls short of it."""
        found = []
        stated = [row for row in self.rows if row.basis is Basis.STATED]
        if any(row.awaits_stage_1 for row in stated):
            found.append(
                "To replay a contradiction needs the fork, though no model. Run this "
                "check where the fork is installed."
            )
        if any(r.is_proof and r.is_contract and not r.awaits_stage_1 for r in stated):
            found.append(
                "To show a wrong text or ending needs the tokenizer. Check with "
                "--url and a server of the fork."
            )
        if any(not (row.is_proof and row.is_contract) for row in stated):
            found.append(
                "Some verdicts have no numbers that this version can use, as when an "
                "older validator gave them. Check with --reference or --url."
            )
        if not self.proofs and (not stated or not self.ledger.evidence_convicts):
            found.append(
                "Some of the answers that convicted it are no longer kept, or did not "
                "fit in the bundle."
            )
        return found
