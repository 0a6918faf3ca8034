# SPDX-License-Identifier: Apache-2.0
"""Stage 2's scores: how far each reported position is from the validator's model.

Pure functions. docs/stage2.md says what each score catches, and why.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vllm.entrypoints.openai.validation_sampling import mae_distance
from vllm.v1.sample.deterministic_utils import (
    MAX_LISTED,
    TAIL,
    WEIGHT_SCALE,
    DrawRule,
    Sha256CounterRNG,
    position_seed,
    uint64_below,
)
from vllm.v1.sample.exact_draw import logprobs_to_weights
from vllm.v1.sample.measurements import Measurements
from vllm.validation.distance.gaps import draw_gap, greedy_gap, tail_gap
from vllm.validation.distance.kept_set import support_error
from vllm.validation.result import PositionScores
from vllm.validation.wire.artifact import Position

LOGPROB_FLOOR = -9999.0
# Below this, honest noise would swamp a comparison of two distributions.
LOWEST_COMPARED_TEMPERATURE = 0.6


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
    rows = []
    with np.errstate(all="ignore"):
        for index, position in enumerate(positions):
            own = Measurements(*(field[index] for field in measured[:-1]))
            rng = Sha256CounterRNG.from_seed_string(position_seed(base_seed, index))
            rows.append(score_position(position, own, rule, contract_version, rng))
    if any(value != value for row in rows for value in row):
        raise ArithmeticError("a score is not a number")
    columns = dict(zip(Scores._fields, zip(*rows, strict=True), strict=True))
    return PositionScores.model_validate({"text": [], **columns})


def score_position(
    position: Position,
    own: Measurements,
    rule: DrawRule,
    contract_version: str,
    rng: Sha256CounterRNG,
) -> Scores:
    """Score one position against `own`, that position's row of Measurements."""
    greedy, rule = rule.greedy, rule.for_scoring()
    temperature = float(rule.temperature)
    replayed = rule.replayed_under(contract_version)
    weights = logprobs_to_weights(
        position.logprobs,
        replayed.temperature,
        replayed.top_p,
        replayed.top_k,
        replayed.min_p,
    )
    ids = (key for key in position.logprobs if key != TAIL)
    logprobs = dict(zip(ids, own.listed.tolist(), strict=False))
    logprobs[TAIL] = float(own.tail)

    # The draw is redone on the executor's kept set, where honest noise cannot move
    # a filter's edge. The support error then answers for that set.
    keys = list(weights)
    scaled = np.array([logprobs[key] for key in keys]) / temperature
    error = support_error(weights, logprobs, own, rule, contract_version)

    entry = position.token if position.token in position.logprobs else TAIL
    in_tail_gap = None
    if entry not in weights:
        gap = 1.0
    elif greedy:
        gap = greedy_gap(float(own.head[0] - own.token))
    else:
        number = (uint64_below(rng, WEIGHT_SCALE) + 0.5) / WEIGHT_SCALE
        gap = draw_gap(scaled, keys.index(entry), number, temperature)
        if entry == TAIL:
            in_tail_gap = tail_gap(
                float(own.tail_low), float(own.tail_high), rng.next_unit()
            )

    rank = 1 if greedy else len(keys) - (TAIL in weights)
    return Scores(
        _mae(position.logprobs, logprobs),
        total_variation(position, weights, logprobs, temperature, error),
        gap,
        error,
        in_tail_gap,
        overclaim(weights.get(entry, 0), entry == TAIL, rank, own, rule),
        uncertainty(own.head, temperature),
    )


def total_variation(
    position: Position,
    weights: Mapping[str, int],
    logprobs: Mapping[str, float],
    temperature: float,
    left_out: float,
) -> float:
    """Between the executor's weights and the validator's distribution, which puts
    `left_out` of its mass outside the executor's kept set."""
    if temperature < LOWEST_COMPARED_TEMPERATURE:
        temperature = LOWEST_COMPARED_TEMPERATURE
        # The tail's value holds only at the request's own temperature.
        kept = {key: position.logprobs[key] for key in weights if key != TAIL}
        if all(value == "-inf" for value in kept.values()):
            return 1.0
        weights = logprobs_to_weights(kept, repr(temperature))
    scaled = np.array([logprobs[key] for key in weights]) / temperature
    shares = np.nan_to_num(np.exp(scaled - np.logaddexp.reduce(scaled)))
    claimed = np.array(list(weights.values())) / WEIGHT_SCALE
    return float(np.abs(claimed - (1 - left_out) * shares).sum() + left_out) / 2


def overclaim(
    weight: int, in_tail: bool, rank: int, own: Measurements, rule: DrawRule
) -> float:
    """Nats by which the reported token is less likely than the executor made out:
    than its weight says, or than the validator's token at the list's last rank."""
    logprob = max(float(own.token), LOGPROB_FLOOR)
    if in_tail:
        return 0.0 if logprob > LOGPROB_FLOOR else -LOGPROB_FLOOR
    excess = own.head[min(rank, MAX_LISTED) - 1] - logprob
    if weight:
        # top_p renormalises, and raises a share by at most 1 / top_p.
        log_share = math.log(weight / WEIGHT_SCALE) + math.log(float(rule.top_p or 1))
        claimed = float(rule.temperature) * log_share + own.survivors
        excess = max(excess, claimed - logprob)
    return float(max(excess, 0))


def uncertainty(head: np.ndarray, temperature: float) -> float:
    """The chance that two draws differ. It depends only on the tokens before."""
    shares = np.exp((head - head[0]) / max(temperature, LOWEST_COMPARED_TEMPERATURE))
    return float(1 - np.square(shares / shares.sum()).sum())


def _mae(claimed: Mapping[str, str], own: Mapping[str, float]) -> float:
    def bounded(value: str | float) -> float:
        return min(max(float(value), LOGPROB_FLOOR), -LOGPROB_FLOOR)

    # Noise at a filter's edge can leave the validator with no tail to compare.
    skipped = TAIL if own[TAIL] == -math.inf else None
    return mae_distance(
        [{key: bounded(value) for key, value in claimed.items() if key != skipped}],
        [{key: bounded(value) for key, value in own.items() if value > -math.inf}],
    )
