# SPDX-License-Identifier: Apache-2.0
"""Holds the sampler `v1-cuda` equal to torch's `exponential_` on this card."""

from collections.abc import Callable
from itertools import product

import numpy as np
import torch

from tools.gpu_check.host import Host, devices
from tools.gpu_check.outcomes import Outcome, skipped
from vllm_verify.samplers import V1_CUDA, noises
from vllm_verify.samplers.cards import COMMON

SEEDS = 1, 2**32 + 7, 2**63 - 1, -2, -(2**63), 2**63 + 1
_STEPS = 3
_NUM_IDS = 4096
# CUDA's fast logarithm is this far from the true one.
_ABSOLUTE, _RELATIVE = 2e-6, 1e-4

Exponentials = Callable[[int, int, int], np.ndarray]


def on_the_card(seed: int, steps: int, vocab_size: int) -> np.ndarray:
    """As the older runner fills a seeded request's row, one step after another."""
    generator = torch.Generator("cuda").manual_seed(seed)
    rows = torch.empty(steps, vocab_size, device="cuda")
    for row in rows:
        row.exponential_(generator=generator)
    return rows.cpu().numpy()


def agrees(threads: int, exponentials: Exponentials = on_the_card) -> bool:
    """The later sizes take a thread's later words, and then its next counter."""
    sizes = 49_152, 200_064, threads + 1000, 4 * threads + 1000
    cases, failures = list(product(SEEDS, sizes)), 0
    for seed, size in cases:
        columns = np.linspace(0, size - 1, _NUM_IDS).astype(np.int64)
        theirs = exponentials(seed, _STEPS, size)[:, columns]
        ours = noises(
            V1_CUDA,
            seed,
            None,
            np.tile(columns, (_STEPS, 1)),
            size,
            threads not in COMMON,
        )
        if not any(np.allclose(np.exp(-n), theirs, _RELATIVE, _ABSOLUTE) for n in ours):
            print(f"    seed {seed}, vocabulary {size}")
            failures += 1
    print(f"`{V1_CUDA}` with {threads} threads: {failures} of {len(cases)} rows differ")
    return not failures


def check(host: Host) -> Outcome:
    if not host.cards:
        return skipped("it needs a GPU's own generator")
    outcome = Outcome()
    for name, device in devices(host):
        card = torch.cuda.get_device_properties(device)
        if agrees(card.multi_processor_count * card.max_threads_per_multi_processor):
            outcome.notes.append(f"`{V1_CUDA}` is torch's noise on {name}")
        else:
            outcome.problems.append(f"`{V1_CUDA}` is not torch's noise on {name}")
    return outcome
