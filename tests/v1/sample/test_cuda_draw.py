# SPDX-License-Identifier: Apache-2.0
"""The CUDA source without a GPU: run under emulation, and compiled by nvcc."""

import ctypes
import math
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch

from tests.support.logit_cases import RULES, every_case, logit_rows, step_inputs
from tests.v1.sample.native_build import ROOT, compile_emulated, needs_native
from tools.conformance import corpus
from tools.gpu_check import kernel
from vllm.v1.sample.ops.deterministic import deterministic_sample
from vllm.v1.sample.ops.draw_kernels import load_cuda_library, run_kernel

pytestmark = needs_native

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    return load_cuda_library(compile_emulated(tmp_path_factory.mktemp("emulated")))


def assert_equals_the_cpu(library, inputs):
    def launch(step, device):
        assert library.exact_draw_sample(ctypes.byref(step), 0, None) is None

    results = run_kernel(launch, *inputs)
    for actual, expected in zip(results, deterministic_sample(*inputs), strict=True):
        assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    ("vocabulary", "dtype", "stride"),
    [
        (40, torch.float16, 7),
        (3001, torch.bfloat16, 1),
        (20_000, torch.float32, 7),
        pytest.param(151_936, torch.bfloat16, 2, marks=pytest.mark.slow),
    ],
)
def test_emulated_kernel_equals_the_cpu(emulated, vocabulary, dtype, stride):
    _, (logits, *per_row) = every_case(vocabulary, dtype)
    assert_equals_the_cpu(emulated, (logits, *(t[::stride] for t in per_row)))


def test_emulated_kernel_on_wide_chunks_and_bad_rows(emulated):
    logits = logit_rows(262_145)["flat"].repeat(3, 1)
    logits[1, -1], logits[2] = math.nan, -math.inf
    inputs = step_inputs(logits, [RULES[8]] * 5, [0, 1, 2, 3, -1])
    assert_equals_the_cpu(emulated, inputs)


def test_emulated_draw_follows_the_corpus(emulated):
    draw = partial(kernel.draw_packed_on, emulated, CPU)
    assert list(corpus.native_outcomes(2000, draw)) == list(
        corpus.native_outcomes(2000)
    )


@pytest.mark.slow
def test_gpu_check_accepts_the_emulated_library(emulated):
    assert kernel.corpus_agrees(emulated, CPU, 20_000)


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("nvcc") is None, reason="there is no nvcc")
def test_nvcc_builds_every_architecture(tmp_path):
    options = [f"-DPython_EXECUTABLE={sys.executable}", "-DVLLM_EXACT_DRAW_CUDA=ON"]
    options.append("-DCMAKE_CUDA_FLAGS=-Xptxas=-v")
    subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path, *options], check=True)
    log = subprocess.check_output(
        ["cmake", "--build", tmp_path], stderr=subprocess.STDOUT, text=True
    )
    subprocess.run(["cmake", "--install", tmp_path, "--prefix", tmp_path], check=True)

    built = set(map(int, re.findall(r"for 'sm_(\d+)'", log)))
    assert built == {75, 80, 90, 100, 110, 120}
    # Loading shows that it needs neither a CUDA runtime nor a driver to be found.
    library = load_cuda_library(tmp_path / "vllm" / "libexact_draw_cuda.so")
    assert library.exact_draw_packed((ctypes.c_int64 * 7)(), 0, 0, None) is None
