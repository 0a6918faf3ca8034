# SPDX-License-Identifier: Apache-2.0
"""Measures given answers as they pass through the engine, in prefill or decode."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from vllm.sampling_params import SamplingParams
from vllm.v1.deterministic.measuring.masks import AnswerMasks
from vllm.v1.deterministic.measuring.memory import Reserve
from vllm.v1.deterministic.measuring.shaping import (
    force_tokens,
    needs_float32,
    shape_logits,
)
from vllm.v1.deterministic.measuring.spans import (
    GivenAnswer,
    Span,
    chunks,
    measure_chunk,
    rows_of,
)
from vllm.v1.deterministic.params import is_measured
from vllm.v1.deterministic.step import Step

# From hidden states, and the slot of each row's request.
LogitsFn = Callable[[torch.Tensor, np.ndarray], torch.Tensor]


class Measurer:
    def __init__(self, chunk_size: int) -> None:
        self._answers: dict[int, GivenAnswer] = {}
        self._chunk_size = chunk_size
        self.reserve = Reserve(chunk_size)

    def add_request(self, slot: int, params: SamplingParams) -> bool:
        """Return whether the request is measured here."""
        self._answers.pop(slot, None)
        if is_measured(params):
            self._answers[slot] = GivenAnswer(params, slot)
            self.reserve.release()
        return slot in self._answers

    def measure_decodes(
        self, step: Step, logits: torch.Tensor, raw: torch.Tensor
    ) -> None:
        """Measure the forced rows of the sampler's processed logits."""
        spans = self._decodes(step)
        for chunk in chunks((span for _, span in spans), self._chunk_size):
            measure_chunk(
                chunk, partial(rows_of, chunk, raw), partial(rows_of, chunk, logits)
            )
        for row, span in spans:
            step.records.measurements[step.req_ids[row]] = span.answer.take_measured()

    def force(self, step: Step, sampled: torch.Tensor) -> None:
        """Put the given tokens in place of those sampled for the forced rows."""
        for _, span in self._decodes(step):
            sampled[span.row].fill_(span.answer.given.tokens[span.start])

    def measure_prefills(
        self,
        step: Step,
        logits_fn: LogitsFn,
        hidden_states: torch.Tensor,
        query_start: np.ndarray,
        prompt_of: Callable[[int], torch.Tensor],
        grammar_masks: Mapping[str, AnswerMasks],
    ) -> None:
        """`query_start` is where each request's rows begin in `hidden_states`, and
        `prompt_of` gives a slot's prompt, on the device. An answer's last step
        records every position."""
        prefills = self._rows(step, in_prefill=True)
        spans, masks = [], {}
        for row, answer in prefills:
            first, last = query_start[row : row + 2].tolist()
            # The engine's prompt ends with all of the answer but its last token.
            end = int(step.positions[row]) + len(answer.tokens)
            start = max(end - (last - first), 0)
            own = masks[answer.slot] = grammar_masks.get(step.req_ids[row])
            size = (min(end, own.length) if own else end) - start
            spans.append(Span(answer, start, last - (end - start), size))

        for chunk in chunks(spans, self._chunk_size):
            _measure_rows(chunk, logits_fn, hidden_states, prompt_of, masks)

        for row, answer in prefills:
            if step.positions[row] >= 0:
                step.records.measurements[step.req_ids[row]] = answer.take_measured()
                del self._answers[answer.slot]

    def _rows(self, step: Step, in_prefill: bool) -> list[tuple[int, GivenAnswer]]:
        rows = ((row, self._answers[slot]) for row, slot in step.rows_in(self._answers))
        return [(row, a) for row, a in rows if a.given.in_prefill == in_prefill]

    def _decodes(self, step: Step) -> list[tuple[int, Span]]:
        return [
            (row, Span(answer, step.positions[row], step.starts[row], 1))
            for row, answer in self._rows(step, in_prefill=False)
            if step.yields[row] and step.positions[row] < len(answer.tokens)
        ]


def _measure_rows(
    chunk: list[Span],
    logits_fn: LogitsFn,
    hidden_states: torch.Tensor,
    prompt_of: Callable[[int], torch.Tensor],
    masks: Mapping[int, AnswerMasks | None],
) -> None:
    """A function of its own, so that a chunk's logits are gone before the next's."""
    answers, sizes = [span.answer for span in chunk], [span.size for span in chunk]
    slots = np.repeat([answer.slot for answer in answers], sizes)
    logits = logits_fn(rows_of(chunk, hidden_states), slots)
    if any(needs_float32(a.params) or a.given.forced is not None for a in answers):
        logits = logits.float()
    parts = list(zip(chunk, logits.split(sizes), strict=True))
    for span, rows in parts:
        _mask(rows, span, masks[span.answer.slot])

    def processed() -> torch.Tensor:
        for span, rows in parts:
            _shape(rows, span, prompt_of(span.answer.slot))
        return logits

    measure_chunk(chunk, lambda: logits, processed)


def _mask(logits: torch.Tensor, span: Span, masks: AnswerMasks | None) -> None:
    if span.answer.params.structured_outputs is None:
        return
    if masks and masks.start <= span.start < span.start + span.size <= masks.end:
        masks.apply(logits, span.start)
    else:
        # Aborted in mid-step, or run by a custom scheduler. Unmasked logits would
        # look like fraud, and NaN is the validator's error.
        logits.fill_(math.nan)


def _shape(logits: torch.Tensor, span: Span, prefilled: torch.Tensor) -> None:
    """Do to a span's logits all that the sampler would, in the same order."""
    answer, given = span.answer, span.answer.given
    prompt = prefilled[: len(prefilled) - len(answer.tokens) + 1]
    shape_logits(
        logits, span.start, answer.params, prompt, answer.tokens, given.min_tokens
    )
    if given.forced is not None:
        force_tokens(logits, given.forced[span.positions])
