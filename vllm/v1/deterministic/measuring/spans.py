# SPDX-License-Identifier: Apache-2.0
"""Measures rows of many answers together, so that launches do not grow with them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from vllm.sampling_params import SamplingParams
from vllm.v1.deterministic.measuring.measure import measure
from vllm.v1.deterministic.params import GivenTokens, draw_rule_of
from vllm.v1.sample.deterministic_utils import DrawRule


@dataclass
class GivenAnswer:
    params: SamplingParams
    slot: int = 0
    measured: list[torch.Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        assert self.params._given_tokens is not None
        self.given: GivenTokens = self.params._given_tokens
        self.tokens = np.array(self.given.tokens)
        self.rule = draw_rule_of(self.params).for_scoring()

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
    """Cut and pack spans into lists of at most `size` rows that share one rule."""
    by_rule: dict[DrawRule, list[Span]] = defaultdict(list)
    for span in spans:
        by_rule[span.answer.rule].append(span)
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


def measure_chunk(chunk: list[Span], logits: torch.Tensor) -> None:
    """Add to each answer's `measured`, from processed logits in the chunk's order."""
    sizes = [span.size for span in chunk]
    widths = [span.answer.given.listed.shape[1] for span in chunk]
    tokens = np.concatenate([span.answer.tokens[span.positions] for span in chunk])
    listed = np.full((len(tokens), max(widths)), -1)
    for span, width, end in zip(chunk, widths, np.cumsum(sizes), strict=True):
        listed[end - span.size : end, :width] = span.answer.given.listed[span.positions]

    packed = measure(logits, chunk[0].answer.rule, tokens, listed)
    before_listed = packed.shape[1] - listed.shape[1]
    for span, width, rows in zip(chunk, widths, packed.split(sizes), strict=True):
        span.answer.measured.append(rows[:, : before_listed + width])
