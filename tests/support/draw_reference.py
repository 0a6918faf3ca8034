# SPDX-License-Identifier: Apache-2.0
"""Logits to token in plain torch and `decimal`: what the kernels are tested against."""

import math
import struct

import numpy as np
import torch

from vllm.v1.sample.deterministic_utils import (
    LISTED_MASS,
    MAX_LISTED,
    NUM_GREEDY_LISTED,
    TAIL,
    DrawRule,
    Sha256CounterRNG,
    choose_contract,
    decimal_sample_from_logprobs,
    position_seed,
)
from vllm.v1.sample.ops.draw_layout import LISTING_WIDTH, TAIL_ID, UNUSED_ID

LOGPROB_SCALE = 10**6
MIN_LOGPROB = -9999


def unpack_draw_params(params: np.ndarray) -> tuple[DrawRule, str]:
    seed, top_k, *numbers = struct.unpack("=64sq" + "dqq" * 3, params.tobytes())
    temperature, top_p, min_p = numbers[::3]
    return DrawRule.from_floats(temperature, top_p, top_k, min_p), seed.decode()


def reference_sample(
    logits: torch.Tensor,
    rows: torch.Tensor,
    params: torch.Tensor,
    positions: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = torch.zeros(len(rows), dtype=torch.int64)
    listing = torch.zeros(len(rows), LISTING_WIDTH, 2, dtype=torch.int64)
    listing[:, :, 0] = UNUSED_ID
    for i, row in enumerate(rows.tolist()):
        if not 0 <= row < len(logits):
            continue
        scores = logits[row].cpu().double()
        if not scores.max().isfinite():
            continue
        rule, base_seed = unpack_draw_params(params[i].cpu().numpy())
        seed = position_seed(base_seed, int(positions[i]))
        tokens[i], entries = _sample_row(scores, rule, seed)
        listing[i, : len(entries)] = torch.tensor(list(entries.items()))
    return tokens.to(logits.device), listing.to(logits.device)


def _sample_row(
    scores: torch.Tensor, rule: DrawRule, seed: str
) -> tuple[int, dict[int, int]]:
    # The sort is stable, so tied tokens rank by id, and each filter keeps a prefix.
    scores, ids = scores.sort(descending=True, stable=True)
    gaps = (scores - scores[0])[scores.isfinite()]
    logprobs = gaps - gaps.exp().sum().log()
    temperature = float(rule.temperature) or 1.0
    masses = (gaps / temperature).exp()
    num_listed, num_kept = _cut(masses, rule)

    entries = {int(ids[i]): _millionths(float(logprobs[i])) for i in range(num_listed)}
    if rule.greedy:
        return int(ids[0]), entries
    if num_kept > num_listed:
        rest = logprobs[num_listed:num_kept] / temperature
        entries[TAIL_ID] = _millionths(temperature * float(rest.logsumexp(0)))

    rng = Sha256CounterRNG.from_seed_string(seed)
    replayed = choose_contract(rule).replay_rule(rule)
    drawn = decimal_sample_from_logprobs(
        {TAIL if t == TAIL_ID else str(t): f"{v}e-6" for t, v in entries.items()},
        rng,
        replayed.temperature,
        replayed.top_p,
        replayed.top_k,
        replayed.min_p,
    )
    if drawn != TAIL:
        return int(drawn), entries
    tail_ids, order = ids[num_listed:num_kept].sort()
    cumulative = masses[num_listed:num_kept][order].cumsum(0)
    index = int((cumulative <= rng.next_unit() * cumulative[-1]).sum())
    return int(tail_ids[min(index, len(tail_ids) - 1)]), entries


def _cut(masses: torch.Tensor, rule: DrawRule) -> tuple[int, int]:
    """How many of the most likely tokens are listed, and how many are kept."""
    if rule.greedy:
        count = min(len(masses), NUM_GREEDY_LISTED)
        return count, count
    masses = masses[masses >= float(rule.min_p or 0)][: rule.top_k]
    if not choose_contract(rule).is_prefiltered:
        return len(masses), len(masses)
    if rule.top_p is not None:
        masses = masses[: _count_to_reach(masses, float(rule.top_p))]
    return min(_count_to_reach(masses, LISTED_MASS), MAX_LISTED), len(masses)


def _count_to_reach(masses: torch.Tensor, share: float) -> int:
    cumulative = masses.cumsum(0)
    return int((cumulative < share * cumulative[-1]).sum()) + 1


def _millionths(logprob: float) -> int:
    return math.floor(max(logprob, MIN_LOGPROB) * LOGPROB_SCALE + 0.5)
