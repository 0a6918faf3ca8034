# SPDX-License-Identifier: Apache-2.0
"""Has a proposer draft with the very numbers that the target will draw with.

Where the two models agree, the draft is then the target's own token. A draft decides
only how many tokens a step gives, and never which.
"""

import numpy as np
import torch

from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.deterministic.executing.drawer import Drawer
from vllm.v1.sample.ops import draw_kernels
from vllm.v1.sample.ops.deterministic import deterministic_sample
from vllm.v1.sample.ops.draw_layout import PARAMS_WIDTH
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

# The slot of a graph's padding. Both kernels draw nothing for it.
_NONE = -1


class OwnDrafts:
    """It runs inside the proposer's CUDA graphs, so its work and its addresses never
    depend on the batch."""

    def __init__(self, num_slots: int, device: torch.device, use_fp64: bool) -> None:
        # [slot] is_drawn, is_seeded, the prompt's last position, and the draw's params.
        self._table = torch.zeros(
            num_slots, 3 + PARAMS_WIDTH, dtype=torch.int64, device=device
        )
        self._use_fp64 = use_fp64
        # With no kernel the draw goes through the host, which a graph cannot do. The
        # proposer's drafts then stand: fewer are kept, and the answer is the same.
        self._can_draw = draw_kernels.launcher(device) is not None

    def update(
        self,
        slots: np.ndarray,
        drawer: Drawer,
        is_seeded: np.ndarray,
        prompt_lens: np.ndarray,
    ) -> None:
        is_drawn, params = drawer.is_drawn[slots], drawer.params[slots]
        columns = slots, is_drawn, is_seeded[slots], prompt_lens[slots] - 1, params
        uploaded = async_tensor_h2d(np.column_stack(columns), self._table.device)
        self._table[uploaded[:, 0]] = uploaded[:, 1:]

    def __call__(
        self,
        drafts: torch.Tensor,
        logits: torch.Tensor,
        slots: torch.Tensor,
        temperature: torch.Tensor,
        seeds: torch.Tensor,
        pos: torch.Tensor,
    ) -> torch.Tensor:
        """Replace the proposer's `drafts` for the requests that have a fixed draw."""
        own = self._table[slots.long()]
        is_drawn, is_seeded = (own[:, :2].bool() & (slots != _NONE)[:, None]).unbind(1)
        if self._can_draw:
            drawn, _ = deterministic_sample(
                logits,
                torch.arange(len(logits), device=logits.device).where(is_drawn, _NONE),
                own[:, 3:],
                (pos - own[:, 2]).clamp_(min=0),
            )
            drafts = drawn.where(is_drawn, drafts)
        seeded = gumbel_sample(
            logits,
            slots.where(is_seeded, _NONE),
            temperature,
            seeds,
            pos,
            apply_temperature=True,
            is_drafting=False,
            use_fp64=self._use_fp64,
        )
        return seeded.where(is_seeded, drafts)
