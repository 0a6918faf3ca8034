# SPDX-License-Identifier: Apache-2.0
"""Has a proposer draft with the very numbers that the target will draw with.

Where the two models agree, the draft is then the target's own token. A draft decides
only how many tokens a step gives, and never which.
"""

import numpy as np
import torch

from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.deterministic.executing.drawer import Drawer
from vllm.v1.sample.deterministic_utils import DrawRule
from vllm.v1.sample.ops.deterministic import deterministic_sample, pack_draw_params
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

# The cheapest draw, for the rows whose result is thrown away.
_UNUSED = pack_draw_params(DrawRule.from_floats(0.0), "0" * 64)


class OwnDrafts:
    """It runs inside the proposer's CUDA graphs, so its work and its addresses never
    depend on the batch."""

    def __init__(self, num_slots: int, device: torch.device, use_fp64: bool) -> None:
        # [slot] is_drawn, is_seeded, the prompt's last position, and the draw's params.
        rows = np.tile(np.concatenate(([0, 0, 0], _UNUSED)), (num_slots, 1))
        self._table = torch.tensor(rows, device=device)
        self._use_fp64 = use_fp64

    def update(
        self,
        slots: np.ndarray,
        drawer: Drawer,
        is_seeded: np.ndarray,
        prompt_lens: np.ndarray,
    ) -> None:
        is_drawn = drawer.is_drawn[slots]
        params = np.where(is_drawn[:, None], drawer.params[slots], _UNUSED)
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
        is_drawn, is_seeded, first_pos = own[:, :3].unbind(1)
        drawn, _ = deterministic_sample(
            logits,
            torch.arange(len(logits), device=logits.device),
            own[:, 3:].contiguous(),
            (pos - first_pos).clamp_(min=0),
        )
        seeded = gumbel_sample(
            logits,
            slots,
            temperature,
            seeds,
            pos,
            apply_temperature=True,
            is_drafting=False,
            use_fp64=self._use_fp64,
        )
        return drawn.where(is_drawn.bool(), seeded.where(is_seeded.bool(), drafts))
