# SPDX-License-Identifier: Apache-2.0
"""Follows one given answer through the engine: in a prefill, or token by token."""

import math
from collections.abc import Callable

import numpy as np
import torch

from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.deterministic.measure import measure
from vllm.v1.deterministic.params import draw_rule_of
from vllm.v1.deterministic.shaping import shape_logits
from vllm.v1.outputs import LogprobsTensors

# At most this many rows of the vocabulary's width exist at once.
CHUNK_POSITIONS = 64

LogitsFn = Callable[[torch.Tensor], torch.Tensor]


class GivenAnswer:
    def __init__(self, params: SamplingParams) -> None:
        given = params._given_tokens
        assert given is not None
        self.params = params
        self.purpose = given.purpose
        self.tokens = np.array(given.tokens)
        self._listed = given.listed
        self._min_tokens = given.min_tokens
        self._rule = draw_rule_of(params)
        self._measured: list[torch.Tensor] = []

    def measure(self, logits: torch.Tensor, start: int) -> torch.Tensor:
        """Measure processed logits, one row per position from `start` on."""
        rows = slice(start, start + len(logits))
        return measure(logits, self._rule, self.tokens[rows], self._listed[rows])

    def measure_prefill(
        self,
        logits_fn: LogitsFn,
        hidden_states: torch.Tensor,
        start: int,
        prompt: torch.Tensor,
        masked_token_ids: torch.Tensor | None,
    ) -> torch.Tensor | None:
        """Take one step's rows, the first of which predicts position `start`.
        It is negative inside the prompt. The last step returns every position."""
        end = start + len(hidden_states)
        for low in range(max(start, 0), end, CHUNK_POSITIONS):
            chunk = hidden_states[low - start :][:CHUNK_POSITIONS]
            logits = logits_fn(chunk).float().contiguous()
            if masked_token_ids is not None:
                logits.index_fill_(1, masked_token_ids, -math.inf)
            shape_logits(
                logits, low, self.params, prompt, self.tokens, self._min_tokens
            )
            self._measured.append(self.measure(logits, low))
        if end < len(self.tokens):
            return None
        measured, self._measured = self._measured, []
        return torch.cat(measured)

    def report_listed(
        self, scores: torch.Tensor, position: int, out: LogprobsTensors, row: int
    ) -> None:
        """Put the listed ids in place of a row's top logprobs, most likely first."""
        listed = self._listed[position]
        if listed[0] < 0:
            return
        ids = async_tensor_h2d(listed[listed >= 0].astype(np.int64), scores.device)
        values, order = scores[ids].sort(descending=True)
        for target, source in (
            (out.logprob_token_ids, ids[order]),
            (out.logprobs, values),
        ):
            # The front end drops repeats, so the token itself pads the row.
            target[row, 1:] = target[row, 0].clone()
            target[row, 1 : 1 + len(ids)] = source
