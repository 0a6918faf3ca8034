# SPDX-License-Identifier: Apache-2.0
"""What the sampler's parts know about the batch in hand."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from vllm.v1.deterministic.transport.records import RecordTensors


@dataclass(slots=True)
class Step:
    """One row for each request, which has a row of logits for each draft and one more.

    There is no position counter to lose in preemption: a position is the sequence
    length minus the prompt length. Nothing is read back from the device.
    """

    req_ids: list[str]
    slots: np.ndarray
    """[num_reqs] Each row's index in the runner's request state."""
    positions: np.ndarray
    """[num_reqs] The index, in its answer, of the token that each row predicts. For a
    request that may keep drafts, only the device knows it."""
    yields: np.ndarray
    """[num_reqs] False for a row in the middle of a chunked prefill."""
    prompt_lens: np.ndarray
    starts: np.ndarray
    """[num_reqs + 1] Where each request's logits begin."""
    records: RecordTensors = field(default_factory=RecordTensors)

    def part(self, first: int, count: int) -> "Step":
        """Some of the requests, whose logits are in a tensor of their own."""
        rows = slice(first, first + count)
        return Step(
            self.req_ids[rows],
            self.slots[rows],
            self.positions[rows],
            self.yields[rows],
            self.prompt_lens[rows],
            self.starts[first : first + count + 1] - self.starts[first],
            self.records,
        )

    def logits_of(self, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows of logits of the requests in a mask, and the request of each."""
        owners = np.repeat(np.arange(len(self.slots)), np.diff(self.starts))
        rows = np.flatnonzero(wanted[owners])
        return rows, owners[rows]

    def rows_in(self, slots: Collection[int]) -> list[tuple[int, int]]:
        """(row, slot) for each request of the batch whose slot is one of these."""
        pairs = enumerate(self.slots.tolist() if slots else ())
        return [(row, slot) for row, slot in pairs if slot in slots]
