# SPDX-License-Identifier: Apache-2.0
"""The sampler of the standalone CPU runner, with VLLM_DETERMINISTIC_SAMPLING=1."""

import numpy as np
import torch

from vllm.v1.deterministic.sampler import DeterministicSamplerMixin
from vllm.v1.worker.cpu.sampler import CPUSampler
from vllm.v1.worker.cpu.states import CPURequestState


# Upstream's two samplers share their methods but no base class, and the mixin is
# typed as the GPU's.
class DeterministicCPUSampler(DeterministicSamplerMixin, CPUSampler):  # type: ignore[misc]
    req_states: CPURequestState  # type: ignore[assignment]

    @property
    def prompt_lens(self) -> np.ndarray:
        return self.req_states.prompt_len_np

    @property
    def all_token_ids(self) -> torch.Tensor:
        return self.req_states.all_token_ids
