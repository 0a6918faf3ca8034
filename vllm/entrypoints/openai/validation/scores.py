# SPDX-License-Identifier: Apache-2.0
"""Stage 2's scores: how far each reported position is from the validator's model.

Pure functions. docs/stage2.md says what each score catches, and why.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vllm.entrypoints.openai.validation.artifact import Position
from vllm.entrypoints.openai.validation.protocol import PositionScores
from vllm.entrypoints.openai.validation_sampling import mae_distance
from vllm.v1.sample.deterministic_utils import (
    CONTRACT_1_1,
    LISTED_MASS,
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

LOGPROB_FLOOR = -9999.0
# No honest noise reaches this many nats; only the excess is scored.
OVERCLAIM_ALLOWANCE = 2.5
# The share by which a tail's mass may differ, beyond the 1% a list may leave out.
TAIL_MASS_SLACK = 0.1


class Scores(NamedTuple):
    mae: float
    total_variation: float
    draw_gap: float
    support_error: float
    tail_gap: float | None
    overclaim: float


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
    with np.errstate(divide="ignore", invalid="ignore"):
        for index, position in enumerate(positions):
            own = Measurements(*(field[index] for field in measured))
            rng = Sha256CounterRNG.from_seed_string(position_seed(base_seed, index))
            rows.append(score_position(position, own, rule, contract_version, rng))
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
    claimed = np.array(list(weights.values())) / WEIGHT_SCALE
    shares = np.nan_to_num(np.exp(scaled - np.logaddexp.reduce(scaled)))
    error = support_error(weights, logprobs, own, rule, contract_version)
    variation = (np.abs(claimed - (1 - error) * shares).sum() + error) / 2

    entry = position.token if position.token in position.logprobs else TAIL
    tail_gap = None
    if entry not in weights:
        gap = 1.0
    elif greedy:
        gap = greedy_gap(float(own.head[0] - own.token))
    else:
        number = (uint64_below(rng, WEIGHT_SCALE) + 0.5) / WEIGHT_SCALE
        gap = draw_gap(scaled, keys.index(entry), number, temperature)
        if entry == TAIL:
            tail_gap = interval_gap(own.tail_low, own.tail_high, rng.next_unit())

    rank = 1 if greedy else len(keys) - (TAIL in weights)
    return Scores(
        _mae(position.logprobs, logprobs),
        float(variation),
        gap,
        error,
        tail_gap,
        overclaim(weights.get(entry, 0), entry == TAIL, rank, own, rule),
    )


def interval_gap(low: np.ndarray, high: np.ndarray, number: float) -> float:
    """How far the number lies outside [low, high], or 1 with no interval."""
    return 1.0 if math.isnan(low) else float(max(low - number, number - high, 0))


def draw_gap(
    scaled: np.ndarray, index: int, number: float, temperature: float
) -> float:
    """How far the random number is from picking entry `index` of tempered logprobs.

    A low temperature turns a little noise into a wide gap, so the gap is at most a
    quarter of the shift in nats that would close it. From temperature 1 up that
    bound never binds, and towards 0 it becomes the greedy gap.
    """
    if scaled[index] == -math.inf:
        return 1.0
    log_odds = math.log(number / (1 - number))
    for split, sign in (index, 1), (index + 1, -1):
        edge = np.logaddexp.reduce(scaled[:split]) - np.logaddexp.reduce(scaled[split:])
        if (shift := sign * (edge - log_odds)) > 0:
            distance = abs((1 + math.tanh(edge / 2)) / 2 - number)
            return float(min(distance, temperature * shift / 4))
    return 0.0


def greedy_gap(margin: float) -> float:
    """The margin in nats to the validator's best token, on the draw gap's scale."""
    return math.tanh(margin / 2) / 2


def support_error(
    weights: Mapping[str, int],
    logprobs: Mapping[str, float],
    own: Measurements,
    rule: DrawRule,
    contract_version: str,
) -> float:
    """The probability that must move for the filters to give the executor's kept set.

    `logprobs` are the validator's, at every listed key.
    """
    temperature = float(rule.temperature)

    def share(values: np.ndarray | Sequence[float]) -> np.ndarray:
        return np.exp((np.asarray(values) - own.survivors) / temperature)

    kept_ids = [key for key in weights if key != TAIL]
    if not kept_ids:
        return 1.0
    kept = np.sort(share([logprobs[key] for key in kept_ids]))[::-1]
    mass, least = kept.sum(), kept[-1]
    is_kept = own.head_ids[:, None] == np.array(kept_ids, dtype=np.int64)
    left_out = share(own.head[~is_kept.any(axis=1)])
    misordered = (left_out - least).clip(0).sum()

    has_tail, tailed = TAIL in weights, contract_version == CONTRACT_1_1
    top_p, top_k = float(rule.top_p or 1), rule.top_k or math.inf
    floor = float(rule.min_p or 0) * share(own.head[0])
    low_target = high_target = top_p
    if tailed:
        high_target = min(top_p, LISTED_MASS)
    else:
        # Under 1.0.0 top_p is a share of the list, which other executors may make
        # longer than the survivors, or cut short at MAX_LISTED.
        listed = share([value for key, value in logprobs.items() if key != TAIL])
        high_target *= max(listed.sum(), 1)
        if len(listed) >= MAX_LISTED:
            low_target *= min(listed.sum(), 1)

    # Any one filter may be what ended the list, so the nearest one counts.
    spare = 1 - LISTED_MASS if has_tail else 0
    is_full = len(kept) >= top_k or (len(kept) >= MAX_LISTED and has_tail == tailed)
    too_few = 0.0 if is_full else low_target * (1 - spare) - mass
    if rule.min_p:
        too_few = min(too_few, (left_out - floor).clip(0).sum() - spare)

    # Every filter must allow the last token.
    longest = min(top_k, MAX_LISTED if tailed else math.inf, len(kept))
    too_many = max(
        kept[int(longest) :].sum(), floor - least, mass - least - high_target
    )

    wrong_tail = 0.0
    if tailed:
        tail = share(own.tail)
        if not has_tail:  # Left-out tokens of the head are already counted.
            tail = max(tail - left_out.sum(), 0)
        tail = tail / (mass + tail) if tail else 0.0
        difference = abs(weights.get(TAIL, 0) / WEIGHT_SCALE - tail)
        wrong_tail = difference - (1 - LISTED_MASS) - TAIL_MASS_SLACK * tail

    errors = misordered, too_few, too_many, wrong_tail
    return float(min(sum(max(error, 0) for error in errors), 1))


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
    return float(max(excess - OVERCLAIM_ALLOWANCE, 0))


def _mae(claimed: Mapping[str, str], own: Mapping[str, float]) -> float:
    def bounded(value: str | float) -> float:
        return min(max(float(value), LOGPROB_FLOOR), -LOGPROB_FLOOR)

    return mae_distance(
        [{key: bounded(value) for key, value in claimed.items()}],
        [{key: bounded(value) for key, value in own.items() if value > -math.inf}],
    )
