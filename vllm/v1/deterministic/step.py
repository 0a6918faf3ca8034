# SPDX-License-Identifier: Apache-2.0
"""What the sampler's parts know about the batch in hand."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from vllm.v1.deterministic.transport.records import RecordTensors


@dataclass(slots=True)
class Step:
    """One row for each request.

    There is no position counter to lose in preemption: a position is the sequence
    length minus the prompt length. Without speculative decoding the host knows
    both exactly, so nothing is read back from the device.
    """

    req_ids: list[str]
    slots: np.ndarray
    """[num_reqs] Each row's index in the runner's request state."""
    positions: np.ndarray
    """[num_reqs] The index, in its answer, of the token that each row predicts."""
    yields: np.ndarray
    """[num_reqs] False for a row in the middle of a chunked prefill."""
    records: RecordTensors = field(default_factory=RecordTensors)

    def rows_in(self, slots: Collection[int]) -> list[tuple[int, int]]:
        """(row, slot) for each request of the batch whose slot is one of these."""
        pairs = enumerate(self.slots.tolist() if slots else ())
        return [(row, slot) for row, slot in pairs if slot in slots]
