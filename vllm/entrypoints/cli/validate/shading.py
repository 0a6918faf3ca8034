# SPDX-License-Identifier: Apache-2.0
"""Decides how each token of an answer is shaded in the report."""

import bisect
import math
from collections.abc import Iterator
from typing import NamedTuple

from vllm.entrypoints.cli.validate.draws import Replayer
from vllm.entrypoints.cli.validate.vocabulary import Vocabulary
from vllm.v1.sample.deterministic_utils import TAIL, is_decimal
from vllm.validation.result import PositionScores, ReplayReport

# A value's shade is the number of steps that it has reached.
SCORE_STEPS = (0.01, 0.03, 0.1, 0.3)
RARITY_STEPS = (2, 10, 30, 100)  # One in so many.
# Score -> the letter of its CSS classes.
SHADED_SCORES = {"draw_gap": "g", "total_variation": "v", "support_error": "s"}
_SHOWN_SCORES = {
    "mae",
    "tail_gap",
    "overclaim",
    "uncertainty",
    "rarity",
    *SHADED_SCORES,
}
# With no seed, a token is shaded in place of its draw gap: one in so many is as rare.
_CHANCE_STEPS = (30, 100, 1000, 10000)


class Token(NamedTuple):
    text: str
    classes: str
    tooltip: str


def by_scores(scores: PositionScores) -> Iterator[Token]:
    columns = {
        name: values for name, values in scores if name in _SHOWN_SCORES and values
    }
    for index, (text, *values) in enumerate(
        zip(scores.text, *columns.values(), strict=False)
    ):
        row = dict(zip(columns, values, strict=True))
        shades = {
            letter: bisect.bisect(SCORE_STEPS, row[name] or 0)
            for name, letter in SHADED_SCORES.items()
        }
        if chance := row.get("rarity"):
            shades["g"] = bisect.bisect(_CHANCE_STEPS, 1 / chance)
        shades["h"] = max(shades.values())
        yield Token(
            text,
            " ".join(f"{letter}{shade}" for letter, shade in shades.items() if shade),
            f"position {index}"
            + "".join(f"\n{name} {value:.3g}" for name, value in row.items() if value),
        )


def by_replay(
    draws: Replayer, replay: ReplayReport | None, vocabulary: Vocabulary | None
) -> Iterator[Token]:
    # Replay goes from the start, and stops at a mismatch.
    reached = replay.n_honest + replay.n_inconclusive if replay else 0
    for index, (token, logprobs) in enumerate(draws.artifact.positions):
        logprob = logprobs.get(token, logprobs.get(TAIL))
        if replay and index == replay.fraud_position:
            classes = "mismatch"
            note = f"the draw gives {draws.replay(index).expected_token}"
        elif not replay or index >= reached:
            classes, note = "unreplayed", "not replayed"
        elif replay.n_inconclusive and (reason := draws.replay(index).reason):
            classes, note = "unreplayed", reason
        else:
            surprise = -float(logprob) if logprob and is_decimal(logprob) else 0.0
            shade = bisect.bisect(RARITY_STEPS, surprise, key=math.log)
            classes = f"r{shade}" if shade else ""
            note = f"{'logprob' if token in logprobs else 'in the tail of'} {logprob}"
        text = vocabulary.text(token) if vocabulary else token
        yield Token(
            f"[{token}]" if text is None else text,
            classes,
            f"position {index}, token {token}\n{note}",
        )
