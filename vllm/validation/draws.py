# SPDX-License-Identifier: Apache-2.0
"""An answer's draws as arrays, with one row for each position."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from vllm.v1.sample import exact_draw
from vllm.v1.sample.deterministic_utils import (
    TAIL,
    WEIGHT_SCALE,
    Contract,
    DrawRule,
    Sha256CounterRNG,
    logprobs_to_weights,
    position_seed,
    uint64_below,
)
from vllm.v1.sample.ops.draw_layout import TAIL_ID, UNUSED_ID
from vllm.validation.wire.positions import PackedPositions, Position, pack_positions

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


class PositionStatus(IntEnum):
    """What the native core made of one position."""

    LEFT_TO_PYTHON = 0
    WEIGHED = 1
    """It is well formed, and its row of Draws is filled in."""
    CONFIRMED = 2
    """Also, the draw gives the reported token."""


class NativeDraws(NamedTuple):
    inputs: tuple[DrawRule, Contract, str]
    draws: Draws
    statuses: np.ndarray
    """uint8 [n] The PositionStatus of each."""


def lay_out_draws(
    positions: Sequence[Position], rule: DrawRule, contract: Contract, base_seed: str
) -> Draws:
    """For well-formed positions. A greedy list is weighed by `rule.for_scoring()`.

    After a replay these are the replay's own arrays, so do not write to them.
    """
    rows: Iterable[int]
    if drawn := draw_natively(pack_positions(positions), rule, contract, base_seed):
        draws = drawn.draws
        rows = np.flatnonzero(drawn.statuses == PositionStatus.LEFT_TO_PYTHON).tolist()
    else:
        width = max(len(position.logprobs) for position in positions)
        draws = _allocate(len(positions), width, np.int64)  # Ten digits need it.
        rows = range(len(positions))
    rule = contract.replay_rule(rule.for_scoring())
    for row in rows:
        _fill_row(draws, row, positions[row], rule, base_seed)
    return draws


def draw_natively(
    positions: Sequence[Position], rule: DrawRule, contract: Contract, base_seed: str
) -> NativeDraws | None:
    """Weigh and draw packed positions: once, for both stages, without the GIL."""
    if not isinstance(positions, PackedPositions):
        return None
    rule = contract.replay_rule(rule.for_scoring())
    inputs, drawn = (rule, contract, base_seed), positions.drawn
    if drawn is None or drawn.inputs != inputs:
        located = positions.located
        draws = _allocate(len(located), located["count"].max(), np.int32)
        statuses = np.empty(len(located), np.uint8)
        exact_draw.core.draw_positions(
            positions.text,
            located,
            (rule.temperature, rule.top_p, rule.top_k, rule.min_p),
            contract.has_tail,
            base_seed,
            statuses,
            *draws,
        )
        drawn = positions.drawn = NativeDraws(inputs, draws, statuses)
    return drawn


def _allocate(count: int, width: int, id_type: type[np.integer]) -> Draws:
    return Draws(
        np.empty(count, np.int64),
        np.empty((count, width), id_type),
        np.empty((count, width)),
        np.empty((count, width), np.int32),
        np.empty(count),
        np.empty(count),
    )


def _fill_row(
    draws: Draws, row: int, position: Position, rule: DrawRule, base_seed: str
) -> None:
    token, logprobs = position
    keys = sorted(logprobs)
    weights = logprobs_to_weights(logprobs, **vars(rule))
    draws.ids[row], draws.logprobs[row] = UNUSED_ID, -np.inf
    draws.tokens[row], draws.weights[row] = int(token), DROPPED
    used = row, slice(len(keys))
    draws.ids[used] = [TAIL_ID if key == TAIL else int(key) for key in keys]
    draws.logprobs[used] = [float(logprobs[key]) for key in keys]
    draws.weights[used] = [weights.get(key, DROPPED) for key in keys]
    rng = Sha256CounterRNG.from_seed_string(position_seed(base_seed, row))
    draws.numbers[row] = (uint64_below(rng, WEIGHT_SCALE) + 0.5) / WEIGHT_SCALE
    draws.tail_numbers[row] = rng.next_unit()
