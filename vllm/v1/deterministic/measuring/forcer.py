# SPDX-License-Identifier: Apache-2.0
"""Makes the engine give the tokens of someone else's answer, one at each step."""

from collections.abc import Iterator

import numpy as np
import torch

from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.deterministic.params import GivenTokens, Purpose
from vllm.v1.deterministic.step import Step
from vllm.v1.outputs import LogprobsTensors


class Forcer:
    def __init__(self) -> None:
        self._given: dict[int, GivenTokens] = {}
        self._reports_listed: dict[int, bool] = {}

    def add_request(self, slot: int, params: SamplingParams) -> None:
        self._given.pop(slot, None)
        given = params._given_tokens
        if given is not None and given.purpose is not Purpose.MEASURE_IN_PREFILL:
            self._given[slot] = given
            is_repeat = given.purpose is Purpose.REPEAT
            self._reports_listed[slot] = is_repeat and bool(params.logprobs)

    def force(self, step: Step, sampled: torch.Tensor) -> None:
        for row, given, position in self._forced(step):
            sampled[row].fill_(given.tokens[position])

    def report_listed(
        self, step: Step, logits: torch.Tensor, out: LogprobsTensors, normalise: bool
    ) -> None:
        """Put the listed ids in place of the top logprobs, most likely first."""
        for row, given, position in self._forced(step):
            listed = given.listed[position]
            if not self._reports_listed[step.slots[row]] or listed[0] < 0:
                continue
            scores = logits[row].float()
            if normalise:
                scores = scores.log_softmax(0)
            ids = async_tensor_h2d(listed[listed >= 0].astype(np.int64), scores.device)
            values, order = scores[ids].sort(descending=True)
            for target, source in (
                (out.logprob_token_ids, ids[order]),
                (out.logprobs, values),
            ):
                # The front end drops repeats, so the token itself pads the row.
                target[row, 1:] = target[row, 0].clone()
                target[row, 1 : 1 + len(ids)] = source

    def _forced(self, step: Step) -> Iterator[tuple[int, GivenTokens, int]]:
        for row, slot in step.rows_in(self._given):
            given, position = self._given[slot], int(step.positions[row])
            if step.yields[row] and position < len(given.tokens):
                yield row, given, position
