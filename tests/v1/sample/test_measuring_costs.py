# SPDX-License-Identifier: Apache-2.0
"""What measuring may cost on a GPU, as far as that can be shown without one."""

import os
import runpy
import subprocess
import sys

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import vllm.triton_utils
from tests.support.logit_cases import typical_logits
from tests.support.measured import CASES, Prefill, peak_bytes
from tests.support.no_sync import DEVICE, Unlaunched, no_sync
from tests.support.servers import GPU_RUNNER
from vllm.v1.deterministic.measuring import measure, memory, sweep, sweep_kernel
from vllm.v1.deterministic.measuring.memory import CHUNK_POSITIONS, PEAK_CHUNKS
from vllm.v1.sample.measurements import NUM_CROWDS

VOCABULARY = 2**14
QWEN_VOCABULARY = 151_936


@pytest.mark.parametrize(
    "case, more",
    [
        *((case, {}) for case in CASES),
        ("contract, top_p 0.95", {"top_k": VOCABULARY - 1}),
    ],
)
def test_the_peak_is_within_what_the_profile_holds(case, more, monkeypatch):
    # A GPU's way holds more.
    monkeypatch.setattr(measure, "sorts_candidates", lambda _: False)
    logits = typical_logits(1, VOCABULARY).expand(CHUNK_POSITIONS, -1)
    assert memory.slab_size(logits) == memory.slab_size(logits.to(DEVICE))
    # The second chunk shows that the first has been freed.
    prefill = Prefill(case, 2 * CHUNK_POSITIONS, VOCABULARY, **more)
    peak = peak_bytes(lambda: prefill.measure(lambda _: logits.contiguous()))
    assert logits.nbytes < peak <= PEAK_CHUNKS * logits.nbytes


def test_only_a_cpu_has_chunks_that_its_allocator_reuses():
    assert memory.chunk_size(1024, QWEN_VOCABULARY, DEVICE) == 256
    on_cpu = memory.chunk_size(1024, QWEN_VOCABULARY, torch.device("cpu"))
    assert 2**24 < on_cpu * QWEN_VOCABULARY * 4 < 2**25


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(sweep, "uses_kernel", lambda _: True)
    monkeypatch.setattr(sweep_kernel, "sweep_kernel", unlaunched := Unlaunched())
    return unlaunched


def bfloat16_logits(rows):
    return torch.empty(rows, QWEN_VOCABULARY, dtype=torch.bfloat16, device=DEVICE)


@pytest.mark.parametrize("case", CASES)
def test_measuring_never_waits_for_the_device(case, kernel):
    prefill = Prefill(case, 9, QWEN_VOCABULARY, DEVICE)
    with no_sync():
        prefill.measure(bfloat16_logits).records.to_cpu_nonblocking()
    assert kernel.grids == ([] if case.startswith("enforced") else [(9,)])


@pytest.mark.parametrize(
    "case", ["bare", "contract", "contract, top_k 20", "contract, min_p"]
)
def test_one_operator_and_the_kernel_read_the_vocabulary(case, kernel):
    prefill = Prefill(case, 256, QWEN_VOCABULARY, DEVICE, is_worst=False)
    with no_sync() as work:
        prefill.measure(bfloat16_logits, chunk_size=256)
    wide = {
        name.split(".")[1]
        for name, shapes in work
        if any(torch.Size(s).numel() > 128 * QWEN_VOCABULARY for s in shapes)
    }
    reads_nothing = {"slice", "view", "alias", "split_with_sizes", "new_full"}
    assert wide - reads_nothing == {"amax", "gather", "index_put_"}
    assert kernel.grids == [(256,)]


def test_the_kernel_agrees_with_its_reference():
    command = sys.executable, "-m", "tests.v1.sample.sweep_probe"
    subprocess.run(command, env=os.environ | GPU_RUNNER, check=True, timeout=600)


@pytest.mark.parametrize("capability", [90, 100])
@pytest.mark.parametrize("dtype, num_crowds", [("bf16", NUM_CROWDS), ("fp32", 0)])
def test_the_kernel_compiles(capability, dtype, num_crowds, monkeypatch, tmp_path):
    # With no GPU, vLLM has put stand-ins in Triton's place.
    monkeypatch.setattr(vllm.triton_utils, "triton", triton)
    monkeypatch.setattr(vllm.triton_utils, "tl", triton.language)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    function = runpy.run_path(sweep_kernel.__file__)["sweep_kernel"]
    constants = {
        "NUM_CROWDS": num_crowds,
        "NUM_BINS": 1 << num_crowds.bit_length(),
        "BLOCK": sweep_kernel.BLOCK,
    }
    types = f"*{dtype}", "i32", "i32", *["*fp32"] * 3, "fp32", "fp32"
    signature = zip(function.arg_names, (*types, *["constexpr"] * 3), strict=True)
    compiled = triton.compile(
        ASTSource(function, dict(signature), constants),
        GPUTarget("cuda", capability, 32),
        {"num_warps": sweep_kernel.NUM_WARPS},
    )
    assert compiled.asm["cubin"] and f".target sm_{capability}" in compiled.asm["ptx"]
