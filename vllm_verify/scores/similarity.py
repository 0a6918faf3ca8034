# SPDX-License-Identifier: Apache-2.0
"""Gonka's own score of an answer. It is for comparison, and decides no verdict."""

import numpy as np

from vllm_verify.wire.logprobs import LogprobTable


@np.errstate(invalid="ignore")
def similarity_of(executor: LogprobTable, validator: LogprobTable) -> float:
    """From each side's own top logprobs, at the same positions."""
    (their_ids, theirs, _), (our_ids, ours, _) = executor, validator
    padded = np.where(their_ids >= 0, theirs, np.inf)
    ranked = np.sort(np.pad(padded, ((0, 0), (0, 1)), constant_values=np.inf))
    lowest, following = ranked[:, :1], ranked[:, 1:2]
    unlisted = 2 * lowest - np.where(following < np.inf, following, lowest - 100)
    is_same = our_ids[:, :, None] == their_ids[:, None]
    listed = np.where(is_same, theirs[:, None], -np.inf).max(2)
    claimed = np.where(is_same.any(2), listed, unlisted)
    distances = abs(ours - claimed) / (1e-6 + abs(ours) + abs(claimed)) / 2
    return float(1 - distances.mean(1, where=our_ids >= 0).mean())
