# SPDX-License-Identifier: Apache-2.0
"""Where a thinking budget forces the end of reasoning, for a whole known answer.

Upstream finds this one step at a time. A test holds the two equal.
"""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from vllm.config.reasoning import ReasoningConfig

# What upstream's samplers give a forced token.
FORCED_LOGIT = 1e9


def forced_ids(
    prompt: list[int],
    answer: list[int],
    budget: int | None,
    config: "ReasoningConfig | None",
) -> np.ndarray | None:
    """[len(answer)] The id that is forced at each position, or -1."""
    if budget is None or config is None:
        return None
    opening = config.reasoning_start_token_ids
    closing = config.natural_reasoning_end_token_ids
    forced_closing = config.reasoning_end_token_ids
    if not (opening and closing and forced_closing):
        return None

    # Each array has one entry for each length that the history passes through.
    history = np.array(prompt + answer[:-1])
    lengths = np.arange(len(history) + 1)

    def ends_with(marker: list[int]) -> np.ndarray:
        found = lengths >= len(marker)
        for back, token in enumerate(reversed(marker), 1):
            found[back:] &= history[: max(len(lengths) - back, 0)] == token
        return found

    def last_start_of(marker: list[int]) -> np.ndarray:
        starts = np.where(ends_with(marker), lengths - len(marker), -1)
        return np.maximum.accumulate(starts)

    opened = last_start_of(opening)
    spent = lengths - opened - len(opening)
    is_forced = (opened > last_start_of(closing)) & (spent >= budget)
    ids = np.full(len(lengths), forced_closing[0], dtype=np.int32)
    for given in range(1, len(forced_closing)):
        ids[ends_with(forced_closing[:given])] = forced_closing[given]
    return np.where(is_forced, ids, -1)[len(prompt) :]
