# SPDX-License-Identifier: Apache-2.0
"""What became of each step, and the table that ends the check."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from benchmarks.tables import print_table

PASSED, FAILED, SKIPPED, REHEARSED = "passed", "FAILED", "skipped", "rehearsed"


@dataclass
class Outcome:
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    speed: str = ""
    is_skipped: bool = False

    def status(self, is_rehearsal: bool) -> str:
        if self.problems:
            return FAILED
        return SKIPPED if self.is_skipped else REHEARSED if is_rehearsal else PASSED


def skipped(why: str) -> Outcome:
    return Outcome(notes=[why], is_skipped=True)


def conclude(outcomes: Mapping[str, Outcome], is_rehearsal: bool) -> int:
    """Print the table, and return the exit status."""
    statuses = {name: each.status(is_rehearsal) for name, each in outcomes.items()}
    print_table(
        ("Step", "Result", "Speed", "Details"),
        (
            (name, statuses[name], each.speed, "; ".join(each.problems + each.notes))
            for name, each in outcomes.items()
        ),
    )
    counts = Counter(statuses.values())
    print(", ".join(f"{count} {status}" for status, count in counts.items()) + ".")
    if is_rehearsal:
        print("A rehearsal shows only that the steps run. Its speeds mean nothing.")
    if counts[SKIPPED] == len(statuses):
        print("Nothing was checked.")
        return 1
    return int(FAILED in counts)
