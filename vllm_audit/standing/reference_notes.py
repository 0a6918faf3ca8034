# SPDX-License-Identifier: Apache-2.0
"""What a standing owes its reader, where the reference has only greedy answers."""

from collections.abc import Collection

from pydantic import BaseModel

from vllm_verify.result import GreedyComparison

USED_UP = "The baseline is used up: this provider has been asked all of its questions."
MAKE_ANOTHER = "Make a new baseline from the reference, and give that in its place."
_OF_A_SERVER = "The reference only chats, so only greedy answers are compared with it."
_OF_A_BASELINE = "Only its answers to the baseline's questions are compared."


class GreedyUse(BaseModel):
    """For one model."""

    baseline: str | None = None
    size: int = 0
    asked: set[int] = set()

    def add(self, comparison: GreedyComparison) -> None:
        place = comparison.baseline
        if (own := place.id if place else None) != self.baseline:
            self.baseline, self.asked = own, set()
            self.size = place.size if place else 0
        if place and place.index is not None:
            self.asked.add(place.index)

    @property
    def is_used_up(self) -> bool:
        return bool(self.baseline) and len(self.asked) >= self.size


def with_notes(
    uses: Collection[GreedyUse], state: str, why: str, step: str
) -> tuple[str, str]:
    """A standing's `why` and its next step."""
    if not uses or state not in ("ok", "unchecked"):
        return why, step
    if any(use.is_used_up for use in uses):
        return f"{why} {USED_UP}" if state == "ok" else USED_UP, MAKE_ANOTHER
    has_baseline = any(use.baseline for use in uses)
    return f"{why} {_OF_A_BASELINE if has_baseline else _OF_A_SERVER}", step
