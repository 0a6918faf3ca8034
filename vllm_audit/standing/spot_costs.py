# SPDX-License-Identifier: Apache-2.0
"""What spot checks may cost, and what one provider's have cost."""

from dataclasses import dataclass, fields
from typing import Self

TOKENS_TO_A_STATE, SHARE = 4000, 0.01
LIMITS = (
    f"at most {TOKENS_TO_A_STATE:,} tokens for each provider's model to reach a state, "
    f"and then {SHARE:.0%} of its traffic"
)
_PREFIX = "spot_check_"


@dataclass
class SpotCosts:
    answers: int = 0
    tokens: int = 0
    """As billed, with those of the prompts."""
    output_tokens: int = 0
    tokens_from_share: int = 0
    """Those of `tokens` that were not spent on reaching a state."""

    def as_counters(self) -> dict[str, int]:
        return {_PREFIX + name: count for name, count in vars(self).items()}

    @classmethod
    def taken_from(cls, counters: dict[str, int]) -> Self:
        return cls(*(counters.pop(_PREFIX + each.name, 0) for each in fields(cls)))
