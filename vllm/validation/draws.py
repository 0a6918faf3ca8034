# SPDX-License-Identifier: Apache-2.0
"""An answer's draws as arrays, with one row for each position."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm.v1.sample.deterministic_utils import (
    TAIL,
    WEIGHT_SCALE,
    DrawRule,
    Sha256CounterRNG,
    position_seed,
    uint64_below,
)
from vllm.v1.sample.exact_draw import logprobs_to_weights
from vllm.v1.sample.ops.draw_layout import TAIL_ID, UNUSED_ID
from vllm.validation.contracts import Contract
from vllm.validation.wire.artifact import Position

DROPPED = -1


class Draws(NamedTuple):
    """Columns are in the order of the draw: ids as strings sort, then the tail."""

    tokens: np.ndarray
    """int64 [n] The reported tokens."""
    ids: np.ndarray
    """[n, width] The listed ids, then TAIL_ID if there is a tail, then UNUSED_ID."""
    logprobs: np.ndarray
    """float64 [n, width] As reported. -inf in unused columns."""
    weights: np.ndarray
    """int32 [n, width] Out of WEIGHT_SCALE. DROPPED if filtered out or unused."""
    numbers: np.ndarray
    """float64 [n] The number that picks an entry, as (integer + 0.5) / WEIGHT_SCALE."""
    tail_numbers: np.ndarray
    """float64 [n] The next number, which picks a token inside the tail."""


def lay_out_draws(
    positions: Sequence[Position], rule: DrawRule, contract: Contract, base_seed: str
) -> Draws:
    """For well-formed positions. A greedy list is weighed by `rule.for_scoring()`."""
    rule = contract.replay_rule(rule.for_scoring())
    shape = len(positions), max(len(position.logprobs) for position in positions)
    draws = Draws(
        np.array([int(position.token) for position in positions]),
        np.full(shape, UNUSED_ID),
        np.full(shape, -np.inf),
        np.full(shape, DROPPED, dtype=np.int32),
        np.empty(len(positions)),
        np.empty(len(positions)),
    )
    for row, (_, logprobs) in enumerate(positions):
        keys = sorted(logprobs)
        weights = logprobs_to_weights(
            logprobs, rule.temperature, rule.top_p, rule.top_k, rule.min_p
        )
        used = row, slice(len(keys))
        draws.ids[used] = [TAIL_ID if key == TAIL else int(key) for key in keys]
        draws.logprobs[used] = [float(logprobs[key]) for key in keys]
        draws.weights[used] = [weights.get(key, DROPPED) for key in keys]
        rng = Sha256CounterRNG.from_seed_string(position_seed(base_seed, row))
        draws.numbers[row] = (uint64_below(rng, WEIGHT_SCALE) + 0.5) / WEIGHT_SCALE
        draws.tail_numbers[row] = rng.next_unit()
    return draws
