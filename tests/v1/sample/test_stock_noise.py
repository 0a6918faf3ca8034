# SPDX-License-Identifier: Apache-2.0
"""Our copy of stock vLLM's seeded noise. If a new release of vLLM fails here, it draws
in another way: see the table of samplers in docs/reference/references.md."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support.servers import GPU_RUNNER
from vllm_verify.samplers import V2, noises

SEEDS = 0, 7, -2, 2**53 - 1, 2**63 - 1, -(2**63)
WIDTH, COUNT, PROMPT = 1500, 8, 30
IDS = np.tile(np.arange(WIDTH), (COUNT, 1))


def rotated(value, bits):
    return (value << bits | value >> 32 - bits) % 2**32


def id_with_hash(wanted):
    """For seed 0 and position 0: MurmurHash3's finish and last word, run backwards."""

    def undo(value, factor):
        return value * pow(factor, -1, 2**32) % 2**32

    before = 0
    for _ in range(3):
        before = (rotated(before, 13) * 5 + 0xE6546B64) % 2**32
    state = undo(wanted ^ wanted >> 16, 0xC2B2AE35)
    state = undo(state ^ state >> 13 ^ state >> 26, 0x85EBCA6B)
    state = undo((state ^ state >> 16 ^ 16) - 0xE6546B64, 5)
    word = undo(rotated(state, 19) ^ before, 0x1B873593)
    return undo(rotated(word, 17), 0xCC9E2D51)


def check_kernel(gumbel_sample, device):
    """It gives only a winner. So logits cancel our noise, but for one small lead."""
    for seed in SEEDS:
        noise = torch.from_numpy(noises(V2, seed, PROMPT, IDS, WIDTH)[0])
        leaders = torch.randint(WIDTH, (COUNT,), generator=torch.manual_seed(0))
        logits = -noise
        logits[range(COUNT), leaders] += 0.01
        logits[noise < -2] = -torch.inf  # Too coarse in float32, and never a winner.
        is_usable = logits[range(COUNT), leaders].isfinite()
        inputs = (
            logits,
            torch.zeros(COUNT, dtype=torch.int64),
            torch.ones(1),
            torch.tensor([seed]),
            torch.arange(COUNT) + PROMPT - 1,
        )
        winners = gumbel_sample(
            *(x.to(device) for x in inputs), apply_temperature=False, is_drafting=False
        )
        assert is_usable.sum() > COUNT / 2
        assert winners.cpu()[is_usable].tolist() == leaders[is_usable].tolist()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the CPU build")
def test_it_is_the_cpu_kernels():
    from vllm.v1.worker.cpu.gumbel import gumbel_sample

    check_kernel(gumbel_sample, "cpu")


def test_it_is_the_triton_kernels():
    """In a process of its own, since Triton reads its variable on import."""
    command = sys.executable, "-m", "tests.v1.sample.test_stock_noise"
    subprocess.run(command, env=os.environ | GPU_RUNNER, check=True)


@pytest.mark.parametrize(("value", "expected"), [(0, 22.874), (2**32 - 1, -2.812)])
def test_the_hashs_extremes_are_finite(value, expected):
    (noise,) = noises(V2, 0, 1, np.array([[id_with_hash(value)]]), 2**32)
    assert noise.item() == pytest.approx(expected, abs=1e-3)


if __name__ == "__main__":
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    check_kernel(gumbel_sample, "cuda" if torch.cuda.is_available() else "cpu")
