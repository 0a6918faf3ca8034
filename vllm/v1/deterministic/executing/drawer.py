# SPDX-License-Identifier: Apache-2.0
"""Draws the tokens of requests that have an `inference_id`."""

from collections import defaultdict

import numpy as np
import torch

from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.deterministic.filters import as_drawn
from vllm.v1.deterministic.params import draw_rule_of
from vllm.v1.deterministic.step import Step
from vllm.v1.sample.deterministic_utils import DrawRule, derive_chain_bound_seed
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.sample.ops.draw_layout import PARAMS_WIDTH, pack_draw_params
from vllm.validation.seeds import derive_choice_seed

# Filtering makes several copies of its rows, which vLLM's memory profile does not see.
# So few fit the 1 GiB that it leaves free.
FILTERED_AT_ONCE = 64


class Drawer:
    def __init__(self, num_slots: int) -> None:
        self.is_drawn = np.zeros(num_slots, dtype=bool)
        self.params = np.zeros((num_slots, PARAMS_WIDTH), dtype=np.int64)
        self._rules: dict[int, DrawRule] = {}

    def add_request(self, slot: int, params: SamplingParams) -> bool:
        """Return whether the request is drawn here."""
        self.is_drawn[slot] = params.inference_id is not None
        if params.inference_id is None:
            return False
        rule = self._rules[slot] = draw_rule_of(params)
        seed = derive_chain_bound_seed(params.seed or 0, params.inference_id)
        seed = derive_choice_seed(seed, params._choice)
        self.params[slot] = pack_draw_params(rule, seed)
        return True

    def draw(
        self, step: Step, logits: torch.Tensor, pos: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the rows that are drawn here, and their tokens.

        `pos` is where each row's input token is in its sequence.
        """
        drawn, owners = step.logits_of(self.is_drawn[step.slots] & step.yields)
        count = len(drawn)
        if not count:
            none = logits.new_empty(0, dtype=torch.int64)
            return none, none
        # One upload for all three.
        origins = step.prompt_lens[owners] - 1
        packed = np.concatenate(
            (self.params[step.slots[owners]].ravel(), drawn, origins)
        )
        params, rows, first_pos = async_tensor_h2d(packed, logits.device).split(
            (count * PARAMS_WIDTH, count, count)
        )
        tokens, listing = topk_topp_sampler.deterministic_sample(
            logits, rows, params.view(count, -1), pos[rows] - first_pos
        )
        step.records.add_draws([step.req_ids[row] for row in owners.tolist()], listing)
        return rows, tokens

    def apply_rules(self, step: Step, logits: torch.Tensor, wanted: np.ndarray) -> None:
        """Filter and scale, in place, the drawn rows of the requests in a mask."""
        rows, owners = step.logits_of(self.is_drawn[step.slots] & wanted)
        by_rule = defaultdict(list)
        for row, slot in zip(rows.tolist(), step.slots[owners].tolist(), strict=True):
            by_rule[self._rules[slot]].append(row)
        for rule, alike in by_rule.items():
            indices = async_tensor_h2d(alike, logits.device, torch.int64)
            for index in indices.split(FILTERED_AT_ONCE):
                logits[index] = as_drawn(logits[index], rule)
