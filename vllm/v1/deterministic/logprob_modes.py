# SPDX-License-Identifier: Apache-2.0
"""Gives each request of a batch its own `logprobs_mode`."""

from typing import cast

import numpy as np
import torch

from vllm.config.model import PROCESSED_LOGPROBS_MODES, LogprobsMode
from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.deterministic.executing.drawer import Drawer
from vllm.v1.deterministic.step import Step


class LogprobModes:
    """Upstream reads one tensor for the whole batch, so the raw rows are put back
    among the processed ones."""

    def __init__(self, default: LogprobsMode, num_slots: int) -> None:
        self.default = default
        self._is_raw, self._is_processed, self._is_normalised = np.zeros(
            (3, num_slots), dtype=bool
        )

    def add_request(self, slot: int, params: SamplingParams) -> bool:
        """Return whether the request reports in another mode than the server's."""
        mode, reports = (
            params.logprobs_mode or self.default,
            params.num_logprobs is not None,
        )
        self._is_processed[slot] = reports and mode in PROCESSED_LOGPROBS_MODES
        self._is_raw[slot] = reports and mode not in PROCESSED_LOGPROBS_MODES
        # A server that reports logits will not do this itself.
        self._is_normalised[slot] = reports and _kind(mode) != _kind(self.default)
        return reports and mode != self.default

    def for_batch(self, slots: np.ndarray) -> LogprobsMode:
        is_ours = self._is_processed[slots].any() or self._is_normalised[slots].any()
        source = "processed" if is_ours else "raw"
        return cast(LogprobsMode, f"{source}_{_kind(self.default)}")

    def reported(
        self, step: Step, raw: torch.Tensor, processed: torch.Tensor, drawer: Drawer
    ) -> torch.Tensor:
        """It may overwrite `processed`."""
        if self.for_batch(step.slots) not in PROCESSED_LOGPROBS_MODES:
            return processed
        logits = processed.float()
        drawer.apply_rules(step, logits, self._is_processed[step.slots])
        if (rows := _rows(step, self._is_raw, raw.device)) is not None:
            logits[rows] = raw[rows].float()
        if (rows := _rows(step, self._is_normalised, raw.device)) is not None:
            logits[rows] = logits[rows].log_softmax(1)
        return logits


def _kind(mode: str) -> str:
    return mode.partition("_")[2]


def _rows(step: Step, by_slot: np.ndarray, device: torch.device) -> torch.Tensor | None:
    rows, _ = step.logits_of(by_slot[step.slots])
    return async_tensor_h2d(rows, device) if len(rows) else None
