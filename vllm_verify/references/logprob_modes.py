# SPDX-License-Identifier: Apache-2.0
"""Whether a replay's logprobs are raw or processed, and what may have shaped them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.logprobs import LOGPROB_FLOOR, LogprobTable

RAW, PROCESSED = "raw_logprobs", "processed_logprobs"
# These mask tokens before even raw logprobs are taken.
_MASKING = "response_format", "structured_outputs", "tools", "functions"
# One odd position may be chance.
_ENOUGH_SIGNS = 3

# top_p cuts about this many times the share of a list's last entry, where that entry
# is among the smallest quarter. No default is taken to cut more than the last figure.
_CUT_FOR_A_LAST_ENTRY, _MOST_CUT = 2, 0.2


def possible_modes(
    replay: LogprobTable, request: dict[str, Any], stated: Mapping[str, float]
) -> tuple[str, ...]:
    """Both, unless the request or the lists show which it is."""
    if (mode := request.get("logprobs_mode")) is not None:
        if mode not in (RAW, PROCESSED):
            raise BadRequest(f"`logprobs_mode` must be `{RAW}` or `{PROCESSED}`.")
        return (mode,)
    shares = np.exp(replay.logprobs)
    total, last = shares.sum(1), np.where(shares > 0, shares, 1).min(1)
    ends_abruptly = (total > 1 - 1e-6) & (last > 0.01) & (last <= 0.5)
    is_cut = _has_cut_entry(replay) or ends_abruptly.sum() >= _ENOUGH_SIGNS
    if is_cut and not any(map(request.get, _MASKING)):
        return (PROCESSED,)
    # top_p would have cut an entry that has nearly all the mass ahead of it.
    room = (1 - stated.get("top_p", 1)) / 10
    is_drawn = stated.get("temperature") != 0
    if is_drawn and room and (total - last > 1 - room).sum() >= _ENOUGH_SIGNS:
        return (RAW,)
    return RAW, PROCESSED


def inferred_defaults(
    replay: LogprobTable, stated: Mapping[str, float]
) -> dict[str, float]:
    """For the settings that a request leaves to the model. Processed logprobs have the
    true ones in them, so these only say how easily an error could have cut a token."""
    defaults = {"temperature": 1.0}
    counts = (replay.logprobs > LOGPROB_FLOOR).sum(1)
    is_whole = np.exp(replay.logprobs).sum(1) > 1 - 1e-6
    is_short = is_whole & (counts < max(counts.max(), 2))
    if _has_cut_entry(replay) or is_short.any():
        cut = _share_cut(replay.logprobs[counts > 1])
        defaults |= {"min_p": cut} if stated.get("top_p") == 1 else {"top_p": 1 - cut}
    if is_whole.all():
        defaults["top_k"] = int(counts.max())
    return defaults


def _share_cut(logprobs: np.ndarray) -> float:
    """The more a filter cuts, the likelier the last entry that it keeps."""
    if len(logprobs) < _ENOUGH_SIGNS:
        return _MOST_CUT
    last = np.where(logprobs > LOGPROB_FLOOR, logprobs, 0).min(1)
    cut = _CUT_FOR_A_LAST_ENTRY * np.exp(np.quantile(last, 0.25))
    return float(min(cut, _MOST_CUT))


def _has_cut_entry(replay: LogprobTable) -> bool:
    return any((x == LOGPROB_FLOOR).any() for x in (replay.logprobs, replay.token))
