# SPDX-License-Identifier: Apache-2.0
"""Draws the tokens of requests that have an `inference_id`."""

import math

import numpy as np
import torch

from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.deterministic.filters import FilterEdges
from vllm.v1.deterministic.params import draw_rule_of
from vllm.v1.deterministic.step import Step
from vllm.v1.sample.deterministic_utils import DrawRule, derive_chain_bound_seed
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.sample.ops.deterministic import PARAMS_WIDTH, pack_draw_params


class Drawer:
    def __init__(self, num_slots: int) -> None:
        self._is_drawn = np.zeros(num_slots, dtype=bool)
        self._params = np.zeros((num_slots, PARAMS_WIDTH), dtype=np.int64)
        self._rules: dict[int, DrawRule] = {}

    def add_request(self, slot: int, params: SamplingParams) -> bool:
        """Return whether the request is drawn here."""
        self._is_drawn[slot] = params.inference_id is not None
        if params.inference_id is None:
            return False
        rule = self._rules[slot] = draw_rule_of(params)
        seed = derive_chain_bound_seed(params.seed or 0, params.inference_id)
        self._params[slot] = pack_draw_params(rule, seed)
        return True

    def draw(
        self, step: Step, logits: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the rows that are drawn here, and their tokens."""
        drawn = self._rows(step)
        count = len(drawn)
        if not count:
            none = logits.new_empty(0, dtype=torch.int64)
            return none, none
        # One upload for all three arguments.
        packed = np.concatenate(
            (self._params[step.slots[drawn]].ravel(), drawn, step.positions[drawn])
        )
        params, rows, positions = async_tensor_h2d(packed, logits.device).split(
            (count * PARAMS_WIDTH, count, count)
        )
        tokens, step.records.draws = topk_topp_sampler.deterministic_sample(
            logits, rows, params.view(count, -1), positions
        )
        step.records.draw_req_ids = [step.req_ids[row] for row in drawn.tolist()]
        return rows, tokens

    def apply_rules(self, step: Step, logits: torch.Tensor) -> torch.Tensor:
        """Filter and scale the drawn rows, as `processed_*` logprobs report them."""
        logits = logits.float()
        for row in self._rows(step).tolist():
            rule = self._rules[step.slots[row]]
            if not rule.greedy:
                values = logits[row : row + 1]
                edge = FilterEdges(values, rule).edge(float(rule.top_p or 1))
                values.masked_fill_(values < edge, -math.inf)
                values.div_(float(rule.temperature))
        return logits

    def _rows(self, step: Step) -> np.ndarray:
        return np.flatnonzero(self._is_drawn[step.slots] & step.yields)
