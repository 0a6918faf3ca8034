# SPDX-License-Identifier: Apache-2.0
"""Measures rows of many answers together, so that launches do not grow with them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.deterministic.measuring.lists import gaps, measure_lists
from vllm.v1.deterministic.measuring.logprobs import measure_logprobs
from vllm.v1.deterministic.measuring.measure import measure
from vllm.v1.deterministic.params import GivenTokens, draw_rule_of


@dataclass
class GivenAnswer:
    params: SamplingParams
    slot: int = 0
    measured: list[torch.Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        assert self.params._given_tokens is not None
        self.given: GivenTokens = self.params._given_tokens
        self.tokens = np.array(self.given.tokens)
        self.rule = draw_rule_of(self.params)
        if self.given.logprobs is None:
            self.rule = self.rule.for_scoring()

    def take_measured(self) -> torch.Tensor:
        pieces, self.measured = self.measured, []
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


class Span(NamedTuple):
    """Consecutive positions of one answer, and their rows in a step's tensor."""

    answer: GivenAnswer
    start: int
    row: int
    size: int

    @property
    def positions(self) -> slice:
        return slice(self.start, self.start + self.size)


def chunks(spans: Iterable[Span], size: int) -> Iterator[list[Span]]:
    """Cut and pack spans into lists of at most `size` rows that are measured alike."""
    by_rule: dict[Hashable, list[Span]] = defaultdict(list)
    for span in spans:
        answer = span.answer
        rule = None if answer.given.bare else answer.rule
        by_rule[rule, answer.given.logprobs].append(span)
    for alike in by_rule.values():
        chunk, room = [], size
        for answer, start, row, left in alike:
            while left > 0:
                taken = min(left, room)
                chunk.append(Span(answer, start, row, taken))
                start, row = start + taken, row + taken
                left, room = left - taken, room - taken
                if not room:
                    yield chunk
                    chunk, room = [], size
        if chunk:
            yield chunk


def rows_of(chunk: list[Span], source: torch.Tensor) -> torch.Tensor:
    return torch.cat([source[span.row : span.row + span.size] for span in chunk])


def measure_chunk(
    chunk: list[Span],
    raw: Callable[[], torch.Tensor],
    processed: Callable[[], torch.Tensor],
) -> None:
    """Add to each answer's `measured`. The two give the chunk's logits before penalties
    and bias, and after. The second may overwrite the first's, so only one is held."""
    first, sizes = chunk[0].answer, [span.size for span in chunk]
    widths = [span.answer.given.listed.shape[1] for span in chunk]
    tokens = np.concatenate([span.answer.tokens[span.positions] for span in chunk])
    listed = np.full((len(tokens), max(widths)), -1)
    for span, width, end in zip(chunk, widths, np.cumsum(sizes), strict=True):
        listed[end - span.size : end, :width] = span.answer.given.listed[span.positions]

    if query := first.given.logprobs:
        logits = raw() if query.mode.startswith("raw") else processed()
        ids = np.column_stack((tokens, listed))
        packed = measure_logprobs(logits, first.rule, query, ids)
    elif first.given.bare:
        ids = np.column_stack((tokens, listed.clip(min=0))).astype(np.int64)
        packed = _measure_bare(ids, raw, processed)
    else:
        packed = measure(processed(), first.rule, tokens, listed)
    for span, width, own in zip(chunk, widths, packed.split(sizes), strict=True):
        padding = (max(widths) - width) * (2 if first.given.bare else 1)
        span.answer.measured.append(own[:, : own.shape[1] - padding])


def _measure_bare(
    ids: np.ndarray,
    raw: Callable[[], torch.Tensor],
    processed: Callable[[], torch.Tensor],
) -> torch.Tensor:
    unshaped = None
    if ids.shape[1] > 1:
        logits = raw()
        unshaped = gaps(logits, async_tensor_h2d(ids, logits.device))
        del logits
    logits = processed()
    return measure_lists(logits, async_tensor_h2d(ids, logits.device), unshaped)
