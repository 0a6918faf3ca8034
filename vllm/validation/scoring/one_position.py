# SPDX-License-Identifier: Apache-2.0
"""Stage 2's scores for callers that hold Python dicts. The work is the arrays'."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vllm.v1.sample.deterministic_utils import (
    TAIL,
    TAIL_CONTRACT,
    WEIGHT_SCALE,
    Contract,
    DrawRule,
    Sha256CounterRNG,
    get_contract,
    uint64_below,
)
from vllm.v1.sample.measurements import Measurements
from vllm.validation.draws import DROPPED, Draws, lay_out_draws
from vllm.validation.scoring.kept_set import kept_set_mismatch
from vllm.validation.scoring.rows import ComparedPositions
from vllm.validation.scoring.scores import score_draws, variation
from vllm.validation.wire.positions import Position
from vllm_verify.result import PositionScores


class Scores(NamedTuple):
    mae: float
    total_variation: float
    draw_gap: float
    support_error: float
    tail_gap: float | None
    overclaim: float
    uncertainty: float


def listed_ids(position: Position) -> list[int]:
    """The ids to measure, in the order in which `score_answer` reads them back."""
    return [int(key) for key in position.logprobs if key != TAIL]


def score_answer(
    positions: Sequence[Position],
    measured: Measurements,
    rule: DrawRule,
    contract_version: str,
    base_seed: str,
) -> PositionScores:
    contract = get_contract(contract_version)
    draws = lay_out_draws(positions, rule, contract, base_seed)
    measured = _in_draw_order(positions, measured, draws)
    return score_draws(draws, measured, rule, contract).report([])


def score_position(
    position: Position,
    own: Measurements,
    rule: DrawRule,
    contract_version: str,
    rng: Sha256CounterRNG,
) -> Scores:
    """Score one position against `own`, that position's row of Measurements."""
    contract = get_contract(contract_version)
    draws = lay_out_draws([position], rule, contract, "")._replace(
        numbers=np.array([(uint64_below(rng, WEIGHT_SCALE) + 0.5) / WEIGHT_SCALE]),
        tail_numbers=np.array([rng.next_unit()]),
    )
    measured = _in_draw_order([position], _as_rows(own), draws)
    scores = dict(score_draws(draws, measured, rule, contract).report([]))
    return Scores(*(scores[name][0] for name in Scores._fields))


@np.errstate(all="ignore")
def support_error(
    weights: Mapping[str, int],
    logprobs: Mapping[str, float],
    own: Measurements,
    rule: DrawRule,
    contract_version: str,
) -> float:
    """The probability that must move for the executor's kept set, `weights`, to be
    one that the filters could give. `logprobs` are the validator's."""
    claimed = {key: "0" for key in logprobs if key != TAIL or key in weights}
    contract = get_contract(contract_version)
    rows = _rows(claimed, weights, logprobs, _as_rows(own), rule, contract)
    return kept_set_mismatch(rows).probability.item()


@np.errstate(all="ignore")
def total_variation(
    position: Position,
    weights: Mapping[str, int],
    logprobs: Mapping[str, float],
    temperature: float,
    left_out: float,
) -> float:
    zero, tail = np.zeros(1), np.array([logprobs.get(TAIL, -np.inf)])
    own = Measurements(zero, zero, tail, zero, zero, zero, zero[None], zero)
    rule = DrawRule.from_floats(temperature)
    rows = _rows(position.logprobs, weights, logprobs, own, rule, TAIL_CONTRACT)
    return variation(rows, left_out).item()


def _rows(
    claimed: dict[str, str],
    weights: Mapping[str, int],
    logprobs: Mapping[str, float],
    own: Measurements,
    rule: DrawRule,
    contract: Contract,
) -> ComparedPositions:
    keys = sorted(claimed)
    draws = lay_out_draws([Position("0", claimed)], rule, contract, "")._replace(
        weights=np.array([[weights.get(key, DROPPED) for key in keys]])
    )
    listed = np.array([[logprobs.get(key, -np.inf) for key in keys]])
    return ComparedPositions(draws, own._replace(listed=listed), rule, contract)


def _as_rows(own: Measurements) -> Measurements:
    return Measurements(*(None if f is None else np.asarray(f)[None] for f in own))  # type: ignore[arg-type]


def _in_draw_order(
    positions: Sequence[Position], measured: Measurements, draws: Draws
) -> Measurements:
    listed = np.full(draws.ids.shape, -np.inf)
    for row, position in enumerate(positions):
        order = np.argsort([key for key in position.logprobs if key != TAIL])
        listed[row, : len(order)] = measured.listed[row, order]
    # Only `least_error` needs the filters' edge.
    edge = measured.head[:, -1] if measured.edge is None else measured.edge
    return measured._replace(listed=listed, edge=edge)
