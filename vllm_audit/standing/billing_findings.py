# SPDX-License-Identifier: Apache-2.0
"""Adds up what is wrong with a provider's bills and wording. It proves no fraud."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from vllm_verify.display.text import counted
from vllm_verify.evidence.ledger import KEPT

# An overcharge is real from this share of the tokens, if it is more than the one
# token an answer that some engines count.
_REAL_SHARE, _LEAST_TOKENS = 0.03, 12
# Other text is real from this many recent answers, and this share of them.
_REAL_ANSWERS, _REAL_SHARE_OF_ANSWERS = 2.5, 0.05
_SENTENCES = {
    "billing": "It billed {share} more tokens than it delivered.",
    "prompt_billing": "It billed {each} an answer more than its prompts have.",
    "prompt": "Its prompts have {each} more than the real model's template gives.",
    "total": "Its `total_tokens` is {each} an answer more than its two counts.",
    "hidden": "It billed {each} an answer that seem to be hidden reasoning.",
    "wording": "The text of {answers} is not that of their tokens.",
    "ending": "It wrote on past the end token in {answers}.",
    "finish_reason": "It gave {answers} a finish reason that no tokens explain.",
    "repetition": "It began {answers} just as an earlier one to the same prompt.",
    "fixed_seed": "The app gave {answers} a seed that it had used before.",
}


class ProviderFinding(NamedTuple):
    kind: str
    size: float
    detail: str
    is_real: bool = False
    """Whether it makes the provider `suspect`."""
    rate: float | None = None
    """The share of recent answers that have it, among those that could."""
    causes: dict[str, float] = {}
    """The same for each cause, the commonest first."""
    examples: Sequence[str] = ()
    """The ids of the latest such answers."""
    model: str | None = None
    peers: dict[str, Any] | None = None
    """How many other `providers` sell the model, and their median `size`, `rate` and
    `causes`. Only a Summary knows."""


class FindingTotals(BaseModel):
    answers: int = 0
    size: int = 0
    recent_answers: float = 0.0
    recent_size: float = 0.0


class BillingFindings(BaseModel):
    entries: dict[str, FindingTotals] = {}
    recent_answers: float = 0.0
    recent_tokens: float = 0.0

    def add(self, tokens: int, sizes: dict[str, int]) -> None:
        self.recent_answers = KEPT * self.recent_answers + 1
        self.recent_tokens = KEPT * self.recent_tokens + tokens
        for kind in _SENTENCES.keys() & {*sizes, *self.entries}:
            entry = self.entries.setdefault(kind, FindingTotals())
            entry.answers += kind in sizes
            entry.size += sizes.get(kind, 0)
            entry.recent_answers = KEPT * entry.recent_answers + (kind in sizes)
            entry.recent_size = KEPT * entry.recent_size + sizes.get(kind, 0)

    def findings(self) -> Iterator[ProviderFinding]:
        for kind, entry in sorted(self.entries.items()):
            if entry.recent_answers < 0.1:
                continue
            share = entry.recent_size / max(self.recent_tokens, 1)
            detail = _SENTENCES[kind].format(
                share=f"{share:.0%}" if share > 0.005 else "under 1%",
                each=counted(round(entry.size / entry.answers), "token"),
                answers=counted(entry.answers, "answer"),
            )
            is_real = self._is_real(kind, entry, share)
            yield ProviderFinding(kind, entry.size, detail, is_real)

    def _is_real(self, kind: str, entry: FindingTotals, share: float) -> bool:
        if kind in ("billing", "prompt_billing"):
            least = max(1.05 * self.recent_answers, _LEAST_TOKENS)
            return entry.recent_size > least and share >= _REAL_SHARE
        least = max(_REAL_SHARE_OF_ANSWERS * self.recent_answers, _REAL_ANSWERS)
        return kind in ("wording", "ending") and entry.recent_answers >= least
