# SPDX-License-Identifier: Apache-2.0
"""Carries one step's records, as arrays, from the sampler to the scheduler.

A record is a drawn token's listing, or a given answer's measurements.
"""

from dataclasses import dataclass, field

import numpy as np
import torch

from vllm.v1.sample.ops.deterministic import UNUSED_ID


@dataclass(slots=True)
class StepRecords:
    draw_rows: dict[str, int]
    draws: np.ndarray
    """[num_draws, entries, 2] (token id, logprob in millionths)."""
    num_entries: list[int]
    measurements: dict[str, np.ndarray]

    def for_request(self, req_id: str) -> np.ndarray | None:
        row = self.draw_rows.get(req_id)
        if row is None:
            return self.measurements.get(req_id)
        return self.draws[row, : self.num_entries[row]]


@dataclass(slots=True)
class RecordTensors:
    """StepRecords while it is still on the device."""

    draw_req_ids: list[str] = field(default_factory=list)
    draws: torch.Tensor = torch.empty(0, 0, 2, dtype=torch.int64)
    measurements: dict[str, torch.Tensor] = field(default_factory=dict)

    def to_cpu_nonblocking(self) -> "RecordTensors":
        return RecordTensors(
            self.draw_req_ids,
            self.draws.to("cpu", non_blocking=True),
            {k: v.to("cpu", non_blocking=True) for k, v in self.measurements.items()},
        )

    def to_numpy(self) -> StepRecords:
        draws = self.draws.numpy()
        num_entries = (draws[:, :, 0] != UNUSED_ID).sum(axis=1)
        return StepRecords(
            {req_id: row for row, req_id in enumerate(self.draw_req_ids)},
            draws[:, : num_entries.max(initial=0)],
            num_entries.tolist(),
            {k: v.numpy() for k, v in self.measurements.items()},
        )
