# SPDX-License-Identifier: Apache-2.0
"""How many rows of the vocabulary's width measuring holds at once."""

import torch

# A chunk is the logits that are computed together. A server has set memory aside to
# sample all its requests, so a chunk may have as many rows as those, up to a limit.
CHUNK_POSITIONS = 64
MAX_CHUNK_POSITIONS = 256
# Whatever copies rows does so for one slab of the chunk at a time, and holds fewer
# copies than there are slabs. So the peak is under two chunks of float32.
_SLABS_A_CHUNK = 8
PEAK_CHUNKS = 2
# A CPU thread's slab stays in its cache, so only the first operator reads memory.
_CACHED_LOGITS = 2**19
# glibc maps a block of 32 MiB anew each time, and its page faults cost as much as all
# of measuring. A smaller one is reused.
_REUSED_LOGITS = 30 * 2**18


def chunk_size(num_slots: int, vocab_size: int, device: torch.device) -> int:
    size = min(max(num_slots, CHUNK_POSITIONS), MAX_CHUNK_POSITIONS)
    return min(size, _REUSED_LOGITS // vocab_size) if device.type == "cpu" else size


def slab_size(logits: torch.Tensor) -> int:
    size = max(len(logits), CHUNK_POSITIONS) // _SLABS_A_CHUNK
    if not logits.is_cpu:
        return size
    return min(
        size, max(_CACHED_LOGITS // logits.shape[1], 1) * torch.get_num_threads()
    )


def slabs(logits: torch.Tensor, count: int | None = None) -> list[slice]:
    """They cover its rows, or else the first `count`."""
    size, count = slab_size(logits), len(logits) if count is None else count
    return [slice(start, start + size) for start in range(0, count, size)]


class Reserve:
    """Holds measuring's peak from the start-up profile to the first validation, so
    that the KV cache leaves room for it. A passing allocation would not do: the CPU
    worker reads its resident size only after the profile has run."""

    def __init__(self, chunk_size: int) -> None:
        self._rows = PEAK_CHUNKS * chunk_size
        self._held: torch.Tensor | None = None

    def hold(self, logits: torch.Tensor) -> None:
        """Only the first call does, and that is the profile's."""
        if self._rows:
            # Written, because untouched pages are not resident.
            shape, self._rows = (self._rows, logits.shape[1]), 0
            self._held = logits.new_ones(shape, dtype=torch.float32)

    def release(self) -> None:
        self._rows, self._held = 0, None
