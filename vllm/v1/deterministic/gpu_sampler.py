# SPDX-License-Identifier: Apache-2.0
"""The sampler of the GPU model runner, with VLLM_DETERMINISTIC_SAMPLING=1."""

import numpy as np
import torch

from vllm.v1.deterministic.sampler import DeterministicSamplerMixin
from vllm.v1.worker.gpu.sample.sampler import Sampler


class DeterministicGPUSampler(DeterministicSamplerMixin, Sampler):
    @property
    def prompt_lens(self) -> np.ndarray:
        return self.req_states.prompt_len.np

    @property
    def all_token_ids(self) -> torch.Tensor:
        return self.req_states.all_token_ids.gpu
