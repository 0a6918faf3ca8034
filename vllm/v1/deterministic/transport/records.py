# SPDX-License-Identifier: Apache-2.0
"""Carries one step's records, as arrays, from the sampler to the scheduler.

A record is a drawn token's listing, or a given answer's measurements.
"""

from dataclasses import dataclass, field

import numpy as np
import torch

from vllm._artifact_json import position_json
from vllm.v1.sample.ops.draw_layout import UNUSED_ID


@dataclass(slots=True)
class StepRecords:
    draw_rows: dict[str, int]
    draws: np.ndarray
    """[num_draws, entries, 2] (token id, logprob in millionths)."""
    num_entries: list[int]
    measurements: dict[str, np.ndarray]

    def for_request(self, req_id: str) -> np.ndarray | None:
        return self.measurements.get(req_id)

    def position(self, req_id: str, new_token_ids: list[int]) -> bytes | None:
        """The new tokens' positions as the JSON that their client will get, one a line.

        Bytes travel inside the step's one message and are copied out of it. An array
        would need a frame of its own, or pin the message for as long as it is kept.
        """
        row = self.draw_rows.get(req_id)
        if row is None or not new_token_ids:
            return None
        lines = []
        for token in new_token_ids:  # The rows after them are of rejected drafts.
            if not (count := self.num_entries[row]):
                return None
            lines.append(position_json(token, self.draws[row, :count]))
            row += 1
        return b"\n".join(lines)


@dataclass(slots=True)
class RecordTensors:
    """StepRecords while it is still on the device."""

    draw_req_ids: list[str] = field(default_factory=list)
    draws: torch.Tensor = torch.empty(0, 0, 2, dtype=torch.int64)
    measurements: dict[str, torch.Tensor] = field(default_factory=dict)

    def add_draws(self, req_ids: list[str], draws: torch.Tensor) -> None:
        """`req_ids` names the request of each row."""
        self.draws = torch.cat((self.draws, draws)) if self.draw_req_ids else draws
        self.draw_req_ids += req_ids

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
            # Backwards, so that a request's first row stays.
            {id_: row for row, id_ in reversed(list(enumerate(self.draw_req_ids)))},
            draws[:, : num_entries.max(initial=0)],
            num_entries.tolist(),
            {k: v.numpy() for k, v in self.measurements.items()},
        )
