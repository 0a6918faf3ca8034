# SPDX-License-Identifier: Apache-2.0
"""Upstream's logits processors, for many positions of one known answer at once.

Upstream's own keep one history per request, so they cannot serve a prefill. A test
holds these equal to them, through forced decode.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch

from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.deterministic.measuring.memory import slab_size
from vllm.v1.deterministic.measuring.thinking import FORCED_LOGIT


def needs_float32(params: SamplingParams) -> bool:
    """A mask is exact in any type, but arithmetic is not."""
    return bool(params.logit_bias) or _has_penalties(params)


def _has_penalties(params: SamplingParams) -> bool:
    penalties = params.frequency_penalty, params.presence_penalty
    return params.repetition_penalty != 1 or any(penalties)


def shape_logits(
    logits: torch.Tensor,
    start: int,
    params: SamplingParams,
    prompt: torch.Tensor,
    answer: np.ndarray,
    min_tokens: int,
) -> None:
    """Process, in place, the logits of answer positions from `start` on."""
    device = logits.device
    if params.allowed_token_ids:
        allowed = _ids(params.allowed_token_ids, device)
        banned = logits.new_ones(logits.shape[1], dtype=torch.bool)
        logits.masked_fill_(banned.index_fill_(0, allowed, False), -math.inf)
    if params.logit_bias:
        bias = async_tensor_h2d(list(params.logit_bias.values()), device, logits.dtype)
        logits.index_add_(
            1, _ids(list(params.logit_bias), device), bias.expand(len(logits), -1)
        )
    if start < min_tokens and params.all_stop_token_ids:
        stop_ids = _ids(list(params.all_stop_token_ids), device)
        has_grammar = params.structured_outputs is not None
        for _, rows in _pieces(logits[: min_tokens - start], len(stop_ids)):
            _ban_stopping(rows, stop_ids, has_grammar)
    if _has_penalties(params):
        for first, rows in _pieces(logits, len(prompt) + start + len(logits)):
            _penalise(rows, start + first, params, prompt, answer)
    if params.bad_words_token_ids:
        _ban_words(logits, start, params.bad_words_token_ids, answer)


def force_tokens(logits: torch.Tensor, forced: np.ndarray) -> None:
    """Make each row's id in `forced` certain, unless it is -1."""
    if len(rows := np.flatnonzero(forced >= 0)):
        _fill_cells(logits, np.stack((rows, forced[rows])), FORCED_LOGIT)


def _pieces(logits: torch.Tensor, width: int) -> Iterator[tuple[int, torch.Tensor]]:
    """Runs of rows, and the first of each, whose `width` columns fit in a slab."""
    size = max(slab_size(logits) * logits.shape[1] // width, 1)
    return zip(itertools.count(0, size), logits.split(size), strict=False)


def _fill_cells(logits: torch.Tensor, cells: np.ndarray, value: float) -> None:
    rows, columns = _ids(cells, logits.device)
    logits.index_put_((rows, columns), logits.new_full((), value))


def _ban_stopping(logits: torch.Tensor, ids: torch.Tensor, has_grammar: bool) -> None:
    before = logits[:, ids] if has_grammar else None
    logits.index_fill_(1, ids, -math.inf)
    if before is not None:  # A grammar that has ended may stop early.
        has_ended = logits.amax(1, keepdim=True) == -math.inf
        logits[:, ids] = before.where(has_ended, -math.inf)


def _penalise(
    logits: torch.Tensor,
    start: int,
    params: SamplingParams,
    prompt: torch.Tensor,
    answer: np.ndarray,
) -> None:
    num_rows, vocab_size = logits.shape
    seen, history = (
        _ids(values, logits.device)
        for values in np.unique(answer[: start + num_rows - 1], return_inverse=True)
    )
    # Only the columns of tokens in the answer or the prompt are touched.
    columns = logits[:, seen]
    # counts[i, j] is how often seen[j] comes before position start + i.
    counts = torch.zeros_like(columns)
    counts[0].index_add_(0, history[:start], logits.new_ones(start))
    counts[1:].scatter_(1, history[start:, None], 1)
    counts.cumsum_(0)
    in_answer = counts > 0

    if (repetition := params.repetition_penalty) != 1:

        def repel(values: torch.Tensor) -> torch.Tensor:
            return torch.where(values > 0, values / repetition, values * repetition)

        # A real id stands in for placeholders that are outside the vocabulary.
        prompt = prompt.where(prompt < vocab_size, prompt.min()).long()
        logits[:, prompt] = repel(logits[:, prompt])
        columns = torch.where(in_answer, repel(columns), logits[:, seen])
    columns.sub_(counts, alpha=params.frequency_penalty)
    logits[:, seen] = columns.sub_(in_answer.float(), alpha=params.presence_penalty)


def _ban_words(
    logits: torch.Tensor, start: int, words: list[list[int]], answer: np.ndarray
) -> None:
    positions = np.arange(start, start + len(logits))
    banned = []
    for *prefix, last in words:
        matches = positions[positions >= len(prefix)]
        for back, token in enumerate(reversed(prefix), 1):
            matches = matches[answer[matches - back] == token]
        banned.append(np.stack((matches - start, np.full_like(matches, last))))
    _fill_cells(logits, np.hstack(banned), -math.inf)


def _ids(values: list[int] | np.ndarray, device: torch.device) -> torch.Tensor:
    return async_tensor_h2d(np.array(values, dtype=np.int64), device)
