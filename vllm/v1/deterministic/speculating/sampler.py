# SPDX-License-Identifier: Apache-2.0
"""The GPU runner's sampler, on an engine that speculates."""

from typing import TYPE_CHECKING, Any

import numpy as np

from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.deterministic.gpu_sampler import DeterministicGPUSampler
from vllm.v1.deterministic.speculating.drafts import OwnDrafts
from vllm.v1.deterministic.step import Step

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch


class SpeculatingSampler(DeterministicGPUSampler):
    def __init__(self, vllm_config: VllmConfig, **kwargs: Any) -> None:
        super().__init__(vllm_config, **kwargs)
        num_slots = kwargs["max_num_reqs"]
        self.is_seeded = np.zeros(num_slots, dtype=bool)
        """By stock vLLM's noise, with a seed that a validator may know."""
        self.own_drafts = OwnDrafts(num_slots, kwargs["device"], self.use_fp64_gumbel)
        self._steps_yielded = np.zeros(num_slots, dtype=np.int64)
        self._added: list[int] = []

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        super().add_request(req_idx, sampling_params)
        self.is_seeded[req_idx] = (
            self.needs_stock_draw[req_idx]
            and sampling_params.seed is not None
            and sampling_params.trace_decode_token_ids is None
        )
        self._takes_part[req_idx] |= self.is_seeded[req_idx]
        self._steps_yielded[req_idx] = 0
        self._added.append(req_idx)

    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        if self._added:
            slots, self._added = np.unique(self._added), []
            self.own_drafts.update(slots, self.drawer, self.is_seeded, self.prompt_lens)

    def _plan(self, batch: "InputBatch") -> Step:
        """The host's lengths count drafts that may be rejected. A given answer keeps
        none, so its steps can be counted instead."""
        step = super()._plan(batch)
        prefilled = np.minimum(step.positions, batch.prefill_len_np - step.prompt_lens)
        step.positions = prefilled + self._steps_yielded[step.slots]
        self._steps_yielded[step.slots] += step.yields
        return step
