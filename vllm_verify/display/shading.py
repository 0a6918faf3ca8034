# SPDX-License-Identifier: Apache-2.0
"""Shades each token of an answer by its Stage 2 scores."""

import bisect
from collections.abc import Iterator, Mapping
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
    "overclaim": "nats by which it is less likely than claimed",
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
    columns = {
        name: values for name, values in scores.items() if name in _MEANINGS and values
    }
    for index, (text, *values) in enumerate(
        zip(scores["text"], *columns.values(), strict=False)
    ):
        row = dict(zip(columns, values, strict=True))
        shades = {
            letter: bisect.bisect(SCORE_STEPS, row.get(name) or 0)
            for name, letter in SHADED_SCORES.items()
        }
        if chance := row.get("rarity"):
            shades["g"] = bisect.bisect(_CHANCE_STEPS, 1 / chance)
        shades["h"] = max(shades.values())
        notes = (f"{_MEANINGS[n]}: {value:.3g}" for n, value in row.items() if value)
        yield Token(
            text,
            " ".join(f"{letter}{shade}" for letter, shade in shades.items() if shade),
            "\n".join([f"token {index + 1}", *notes]),
        )
