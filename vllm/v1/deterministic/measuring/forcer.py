# SPDX-License-Identifier: Apache-2.0
"""Makes the engine give the tokens of someone else's answer, one at each step."""

import torch

from vllm.sampling_params import SamplingParams
from vllm.v1.deterministic.params import Purpose
from vllm.v1.deterministic.step import Step


class Forcer:
    def __init__(self) -> None:
        self._tokens: dict[int, list[int]] = {}

    def add_request(self, slot: int, params: SamplingParams) -> None:
        self._tokens.pop(slot, None)
        given = params._given_tokens
        if given is not None and given.purpose is Purpose.MEASURE_IN_DECODE:
            self._tokens[slot] = given.tokens

    def force(self, step: Step, sampled: torch.Tensor) -> None:
        for row, slot in step.rows_in(self._tokens):
            tokens, position = self._tokens[slot], int(step.positions[row])
            if step.yields[row] and position < len(tokens):
                sampled[step.starts[row]].fill_(tokens[position])
