# SPDX-License-Identifier: Apache-2.0
"""Stage 2's scores: how far each reported position is from the validator's model.

Pure functions over whole arrays. docs/reference/api.md says what each score means.
"""

import numpy as np

from vllm.entrypoints.openai.validation_sampling import MISSING_DISTANCE
from vllm.v1.sample.deterministic_utils import (
    MAX_LISTED,
    WEIGHT_SCALE,
    Contract,
    DrawRule,
)
from vllm.v1.sample.measurements import Measurements
from vllm.validation.draws import DROPPED, Draws
from vllm.validation.scoring.draw_errors import draw_errors, tail_errors
from vllm.validation.scoring.kept_set import kept_set_mismatch
from vllm.validation.scoring.own_list import ValidatorListing
from vllm.validation.scoring.rows import ComparedPositions
from vllm_verify.scores.arrays import (
    LOWEST_COMPARED_TEMPERATURE,
    ScoreArrays,
    uncertainty,
)
from vllm_verify.scores.errors import logprob_errors
from vllm_verify.scores.gaps import Values, greedy_gap, log_sum, tail_gap
from vllm_verify.wire.logprobs import LOGPROB_FLOOR

# Scoring a long answer in blocks bounds its memory, and stays in the cache.
_BLOCK_POSITIONS = 2048
_NOT_EVERYWHERE = ("tail_gap", "least_tail_error", "most_tail_error", "logprob_error")


@np.errstate(all="ignore")
def score_draws(
    draws: Draws, measured: Measurements, rule: DrawRule, contract: Contract
) -> ScoreArrays:
    """`measured.listed` has the columns of `draws.ids`."""
    table = np.empty((len(ScoreArrays._fields), len(draws.tokens)))
    for start in range(0, table.shape[1], _BLOCK_POSITIONS):
        block = slice(start, start + _BLOCK_POSITIONS)
        table[:, block] = _score_rows(_rows(block, draws, measured, rule, contract))
    scores = ScoreArrays(*table)
    for name, values in scores._asdict().items():
        if name not in _NOT_EVERYWHERE and np.isnan(values).any():
            raise ArithmeticError(f"{name} is not a number")
    return scores


@np.errstate(all="ignore")
def other_winners(
    draws: Draws,
    measured: Measurements,
    rule: DrawRule,
    contract: Contract,
    scores: ScoreArrays,
) -> dict[int, int]:
    """By position, the token that the validator's model gives in place of the reported
    one. It is for display, so a long answer gets only its worst."""
    worst = np.argsort(-scores.least_error)[:_BLOCK_POSITIONS]
    lost = worst[scores.least_error[worst] > 0]
    rows = _rows(lost, draws, measured, rule, contract)
    winners = ValidatorListing(rows).winners()
    is_other = (winners >= 0) & (winners != rows.draws.tokens)
    return dict(zip(lost[is_other].tolist(), winners[is_other].tolist(), strict=True))


def _rows(
    part: slice | np.ndarray,
    draws: Draws,
    measured: Measurements,
    rule: DrawRule,
    contract: Contract,
) -> ComparedPositions:
    own = Measurements(*(np.asarray(a)[part].astype(np.float32) for a in measured))
    return ComparedPositions(Draws(*(a[part] for a in draws)), own, rule, contract)


def _score_rows(rows: ComparedPositions) -> ScoreArrays:
    own, draws = rows.own, rows.draws
    mismatch = kept_set_mismatch(rows)
    is_drawable = rows.weight != DROPPED
    if rows.greedy:
        gap, rank = greedy_gap(rows.best - own.token), 1
    else:
        gap = rows.split.gap(draws.numbers, rows.temperature)
        rank = np.count_nonzero(rows.is_kept & rows.is_id, axis=1)
    has_tail_draw = ~rows.is_listed & is_drawable & (not rows.greedy)
    in_tail_gap = tail_gap(own.tail_low, own.tail_high, draws.tail_numbers)
    return ScoreArrays(
        _mae(rows),
        _total_variation(rows, mismatch.probability),
        np.where(is_drawable, gap, 1),
        mismatch.probability,
        np.where(has_tail_draw, in_tail_gap, np.nan),
        _overclaim(rows, rank),
        uncertainty(rows.head, rows.temperature),
        *draw_errors(rows, mismatch.nats),
        *tail_errors(rows),
        logprob_errors(rows.listed, draws.logprobs),
    )


def _total_variation(rows: ComparedPositions, left_out: Values) -> np.ndarray:
    """The total variation between the executor's weights and the validator's
    distribution, which puts `left_out` of its mass outside the executor's kept set."""
    is_empty: Values = False
    if rows.temperature < LOWEST_COMPARED_TEMPERATURE:
        # The tail's value holds only at the request's own temperature.
        scaled = rows.kept_ids / LOWEST_COMPARED_TEMPERATURE
        kept = np.where(rows.is_kept & rows.is_id, rows.draws.logprobs, -np.inf)
        is_empty = kept.max(1) == -np.inf
        claimed = _softmax(kept.clip(max=-LOGPROB_FLOOR) / LOWEST_COMPARED_TEMPERATURE)
    else:
        scaled = rows.kept_scaled
        claimed = np.maximum(rows.draws.weights, 0).astype(np.float32) / WEIGHT_SCALE
    shares = _softmax(scaled) * np.asarray(1 - left_out, dtype=np.float32)[..., None]
    return np.where(is_empty, 1, (np.abs(claimed - shares).sum(1) + left_out) / 2)


def _overclaim(rows: ComparedPositions, rank: Values) -> np.ndarray:
    """Nats by which the reported token is less likely than the executor made out:
    than its weight says, or than the validator's token at the list's last rank."""
    logprob = np.maximum(rows.own.token, LOGPROB_FLOOR)
    by_rank = rows.head[rows.index, np.minimum(rank, MAX_LISTED) - 1]
    # top_p renormalises, and raises a share by at most 1 / top_p.
    log_share = np.log(np.maximum(rows.weight, 0) / WEIGHT_SCALE) + np.log(rows.top_p)
    by_weight = rows.temperature * log_share + rows.own.survivors
    excess = np.maximum(np.maximum(by_rank, by_weight) - logprob, 0)
    return np.where(rows.is_listed, excess, (logprob == LOGPROB_FLOOR) * -LOGPROB_FLOOR)


def _mae(rows: ComparedPositions) -> np.ndarray:
    """Gonka's `mae_distance`, of each position."""
    is_missing = rows.entries == -np.inf
    # Noise at a filter's edge can leave the validator with no tail to compare.
    counts = rows.is_used & ~(rows.is_tail & is_missing)
    claimed = rows.draws.logprobs.clip(LOGPROB_FLOOR, -LOGPROB_FLOOR).astype(np.float32)
    errors = np.abs(claimed - np.maximum(rows.entries, LOGPROB_FLOOR))
    errors[is_missing] = MISSING_DISTANCE
    return (errors * counts).sum(1) / np.maximum(np.count_nonzero(counts, axis=1), 1)


def _softmax(scaled: np.ndarray) -> np.ndarray:
    """All 0 for a row with no weight."""
    return np.exp(
        scaled - np.maximum(log_sum(scaled), np.finfo(scaled.dtype).min)[:, None]
    )
