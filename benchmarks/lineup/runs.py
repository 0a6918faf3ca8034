# SPDX-License-Identifier: Apache-2.0
"""Feeds judged answers to a ledger, in many orders."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vllm_verify.evidence.ledger import Ledger
from vllm_verify.judging.lineup_control import set_control
from vllm_verify.result import Control, ValidationResponse


class Answer(NamedTuple):
    tokens: int
    result: ValidationResponse


def shuffled(answers: Sequence[Answer], rng: np.random.Generator) -> Iterator[Answer]:
    """Without end. Each comes once before any comes again."""
    while True:
        yield from (answers[index] for index in rng.permutation(len(answers)))


def tokens_until_named(
    answers: Iterable[Answer],
    most: int,
    controls: dict[str, Control] | None = None,
    counts_repeats: bool = True,
) -> float:
    """Infinite if no suspect is named within `most`."""
    ledger, tokens, seen = Ledger(), 0, set[str]()

    def is_first(context: str) -> bool:
        is_new = context not in seen
        seen.add(context)
        return is_new or counts_repeats

    for count, result in answers:
        if tokens >= most:
            break
        entries = [entry.model_copy() for entry in result.lineup]
        for entry in entries if controls else ():
            set_control(entry, (controls or {})[entry.name])
        # Only the lineup's alarms, so that nothing else takes the credit.
        own = result.model_copy(update={"lineup": entries})
        ledger.add(own, lambda _: False, is_first)
        tokens += count
        if ledger.resembles:
            return tokens
    return math.inf
