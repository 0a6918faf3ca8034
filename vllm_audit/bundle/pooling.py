# SPDX-License-Identifier: Apache-2.0
"""Two sums of a bundle's evidence. A finding of fraud is repeated only by both."""

from dataclasses import dataclass, field

from vllm_audit.bundle.answer import BundledAnswer
from vllm_audit.standing.inspection import inspect
from vllm_audit.standing.provider import Standing
from vllm_audit.store.cases import UNCONTROLLED, LedgerChange, log10_totals
from vllm_verify.evidence.alarm import SHARES
from vllm_verify.evidence.ledger import Ledger
from vllm_verify.result import ValidationResponse


@dataclass
class OwnSum:
    """A new standing, by this release's rules. It believes no stated ledger."""

    standing: Standing = field(default_factory=Standing)
    _seen: set[str] = field(default_factory=set)

    @classmethod
    def of_a_case(cls) -> "OwnSum":
        """A case is cut from a longer ledger, whose bets had been placed by then."""
        own = cls()
        own.standing.ledger.distance.wealth = list(SHARES.values())
        return own

    def add(self, answer: BundledAnswer, result: ValidationResponse) -> None:
        def is_new(key: bytes) -> bool:
            was_seen = key.hex() in self._seen
            self._seen.add(key.hex())
            return not was_seen

        self._seen.update(answer.entry.repeats if answer.entry else ())
        self.standing.add(sample := answer.sample, result, is_new)
        for seen in inspect(sample):
            self.standing.passing.add(sample.shared_model, seen, None)


@dataclass
class StatedSum:
    """Follows the stated ledgers. A rise counts only at an answer that is repeated, and
    a fall anywhere, so to leave out what spoke for the provider gains nothing."""

    log10_peak: float = 0.0
    ledger: Ledger = field(default_factory=Ledger)
    _counted: dict[str, float] = field(default_factory=dict)

    def add(self, entry: LedgerChange, is_repeated: bool) -> None:
        self._move(entry.before, False)
        self._move(entry.after, is_repeated)

    def _move(self, ledger: Ledger, is_repeated: bool) -> None:
        before, self.ledger = log10_totals(self.ledger), ledger
        for name, total in log10_totals(ledger).items():
            rise = total - before.get(name, 0)
            rise = rise if is_repeated else min(rise, 0)
            self._counted[name] = self._counted.get(name, 0) + rise
        self.log10_peak = max(self.log10_peak, highest(self._counted))


def highest(totals: dict[str, float]) -> float:
    """Of those that can convict."""
    return max(t for name, t in totals.items() if not name.startswith(UNCONTROLLED))
