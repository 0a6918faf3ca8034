# SPDX-License-Identifier: Apache-2.0
"""Shades each token of an answer by its Stage 2 scores."""

import bisect
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import count, repeat
from typing import Any, NamedTuple

# A value's shade is the number of steps that it has reached.
SCORE_STEPS = (0.01, 0.03, 0.1, 0.3)
RARITY_STEPS = (2, 10, 30, 100)  # For a replayed token: one in so many.
# Score -> the letter of its CSS classes.
SHADED_SCORES = {"draw_gap": "g", "total_variation": "v", "support_error": "s"}
_MEANINGS = {
    "draw_gap": "how far it is from the model's pick",
    "rarity": "the chance of a token this unlikely",
    "mae": "the mean error of its logprobs",
    "total_variation": "the share of probability that is misplaced",
    "support_error": "the share of probability that its list leaves out",
    "tail_gap": "how far it is from the pick among unlisted tokens",
    "overclaim": "how much its logprob is overstated",
    "uncertainty": "the chance that two draws differ here",
}
# With no seed, a token is shaded in place of its draw gap: one in so many is as rare.
_CHANCE_STEPS = (30, 100, 1000, 10000)


class Token(NamedTuple):
    text: str
    classes: str
    tooltip: str


class Shown(NamedTuple):
    """An answer, as a page shows it."""

    message: Any
    length: int | None
    tokens: Iterator[Token]
    kind: str = "scores"
    as_ids: bool = False


def by_scores(scores: Mapping[str, list[Any]]) -> Iterator[Token]:
    """Column by column, since an answer may have 100,000 tokens."""
    columns = {n: values for n, values in scores.items() if n in _MEANINGS and values}
    notes = (
        [f"\n{_MEANINGS[name]}: {value:.3g}" if value else "" for value in values]
        for name, values in columns.items()
    )
    places = (f"token {number}" for number in count(1))
    tooltips = map("".join, zip(places, *notes, strict=False))
    shaded = (columns.get(name) or repeat(None) for name in ("rarity", *SHADED_SCORES))
    return map(Token, scores["text"], map(_classes, *shaded), tooltips)


def _classes(chance: float | None, *scores: float | None) -> str:
    shades = [bisect.bisect(SCORE_STEPS, score or 0) for score in scores]
    if chance:
        shades[0] = bisect.bisect(_CHANCE_STEPS, 1 / chance)
    return _spelled(*shades, max(shades))


@cache
def _spelled(*shades: int) -> str:
    pairs = zip([*SHADED_SCORES.values(), "h"], shades, strict=True)
    return " ".join(f"{letter}{shade}" for letter, shade in pairs if shade)
