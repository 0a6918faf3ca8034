# SPDX-License-Identifier: Apache-2.0
"""A model runner's output layer, for rows that the runner itself does not sample."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


def compute_logits(
    runner: "GPUModelRunner",
    req_ids: list[str],
    hidden_states: torch.Tensor,
    slots: np.ndarray,
) -> torch.Tensor:
    """`req_ids` is the whole batch, and `slots` names the request of each row."""
    if runner.lora_config:
        # The output layer holds one adapter id for each row that it expects.
        # The next step sets its own.
        adapters = tuple(runner.lora_state.lora_ids[slots].tolist())
        active = runner.lora_state.get_activate_loras(req_ids)
        runner._set_active_loras(adapters, adapters, active)
    model: Any = runner.model
    logits = model.compute_logits(hidden_states)
    if runner.masked_token_ids is not None:
        logits.index_fill_(1, runner.masked_token_ids, -torch.inf)
    return logits
