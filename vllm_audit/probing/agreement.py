# SPDX-License-Identifier: Apache-2.0
"""Sets providers' greedy texts beside each other, where there is no reference.

Two texts are compared word by word until they part. The share of words at which they
part has an interval that may be read at any time, as a provider's error has.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations
from os.path import commonprefix

import numpy as np
import regex

from vllm_verify.evidence.error_meter import ODDS
from vllm_verify.evidence.lines import FLOORS, MARGIN, Precision
from vllm_verify.references.chat.greedy_answer import hides_reasoning, parts_of
from vllm_verify.scores.gaps import log_sum
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.shapes import Json

_WORD = regex.compile(r"\p{Han}|\w+|\S")
# For each nat of error, a small model parts at this share of words. A large one is
# surer of itself, and parts less often.
_RATE_A_NAT = 0.36
_RATES = np.geomspace(0.004, 0.95, 120)
CAVEAT = (
    "Agreement does not prove the model: providers that run the same copy agree too, "
    "and the odd one out may be the only honest one."
)
_NEXT_STEP = "Add --reference or --baseline, to find out which of them are right."


@dataclass
class _Pair:
    words: int = 0
    partings: int = 0

    def add(self, first: str, second: str) -> None:
        shared = commonprefix([first, second])
        has_parted = shared not in (first, second)
        self.words += len(_WORD.findall(shared + "x" * has_parted))
        self.partings += has_parted

    @property
    def rate(self) -> float:
        return self.partings / (self.words or 1)

    @property
    def interval(self) -> tuple[float, float]:
        """The rates that a mixture of all has not beaten by ODDS to 1."""
        logs = self.partings * np.log(_RATES)
        logs += (self.words - self.partings) * np.log1p(-_RATES)
        left = _RATES[logs > log_sum(logs) - math.log(len(_RATES) * ODDS)]
        return left.min(), left.max()


@dataclass
class Agreement:
    names: list[str]
    precision: Precision = 16
    _pairs: dict[frozenset[str], _Pair] = field(
        default_factory=lambda: defaultdict(_Pair)
    )

    def add(self, answers: Mapping[str, BareAnswer | None]) -> None:
        """Each provider's answer to one request."""
        texts = {
            name: parts_of(answer.message)
            for name, answer in answers.items()
            if answer and not hides_reasoning(answer)
        }
        for first, second in combinations(texts, 2):
            if bool(texts[first][0]) == bool(texts[second][0]):
                pair = self._of(first, second)
                pair.add(*("\n".join(texts[n]).strip() for n in (first, second)))

    def is_known(self, name: str) -> bool:
        """Whether more of its answers would change nothing."""
        if len(self.names) < 2 or all(map(self._is_placed, self.names)):
            return True
        return self._is_apart(name) and len(self._apart) < 2

    def as_json(self, name: str) -> Json:
        """What takes the place of a standing's own fields."""
        if len(self.names) < 2:
            return {"why": "No other provider answered.", "next_step": _NEXT_STEP}
        closest = self._closest
        against = [self._of(name, other) for other in closest if other != name]
        words = sum(pair.words for pair in against)
        rate = sum(pair.partings for pair in against) / (words or 1)
        state, why = self._judged(name, rate)
        return {
            "state": state,
            "why": why,
            "next_step": _NEXT_STEP,
            "match_rate": round(1 - rate, 3) if words else None,
            "agrees_with": sorted(self._group_of(name) - {name}),
        }

    def _judged(self, name: str, rate: float) -> tuple[str, str]:
        closest, alike = self._closest, self._group_of(name) - {name}
        largest = max(map(len, map(self._group_of, self._apart)), default=0)
        if self._is_apart(name) and largest < len(self.names) - len(self._apart):
            return "suspect", (
                f"It is an odd one out. Its greedy text differs from that of "
                f"{' and '.join(closest)} at {rate:.0%} of words, and theirs from each "
                f"other at {self._of(*closest).rate:.0%}."
            )
        if alike:
            why = f"It agrees with {', '.join(sorted(alike))}."
            if self._apart and largest >= len(self.names) - len(self._apart):
                why += " As many others agree on other answers, so none is the odd one."
            return "unchecked", why
        why = "Too little was seen to say whether it agrees with the others."
        return "unchecked", why

    def _of(self, first: str, second: str) -> _Pair:
        return self._pairs[frozenset((first, second))]

    @property
    def _closest(self) -> tuple[str, str]:
        return min(combinations(self.names, 2), key=lambda p: self._of(*p).interval[1])

    @property
    def _floor(self) -> float:
        return _RATE_A_NAT * FLOORS[self.precision]

    def _is_apart(self, name: str) -> bool:
        """From both of the closest two, by more than those are from each other."""
        closest = self._closest
        line = max(self._floor, MARGIN * self._of(*closest).interval[1])
        return name not in closest and all(
            self._of(name, other).interval[0] > line for other in closest
        )

    @property
    def _apart(self) -> list[str]:
        return list(filter(self._is_apart, self.names))

    def _group_of(self, name: str) -> set[str]:
        most = MARGIN * self._floor
        others = (other for other in self.names if other != name)
        return {name, *(o for o in others if self._of(name, o).interval[1] <= most)}

    def _is_placed(self, name: str) -> bool:
        return self._is_apart(name) or len(self._group_of(name)) > 1
