# SPDX-License-Identifier: Apache-2.0
"""Compiles parts of csrc/ with flags that only tests use."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from vllm.v1.sample.exact_draw import NATIVE

ROOT = Path(__file__).parents[3]
CSRC = ROOT / "csrc"
HARNESS = Path(__file__).with_name("native")
COMPILER = os.environ.get("CXX", "c++")
SANITIZERS = [
    "-O1",
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
]

needs_native = pytest.mark.skipif(not NATIVE, reason="the native core is not built")


def compile_cpp(output, *arguments):
    if shutil.which(COMPILER) is None:
        pytest.skip("there is no C++ compiler")
    command = [COMPILER, "-std=c++17", f"-I{CSRC}", *arguments, "-o", output]
    subprocess.run(command, check=True)
    return output


def compile_emulated(folder):
    """The CUDA library, with each of a block's threads as a fibre on the CPU."""
    # A fortified longjmp refuses to change stacks.
    flags = ["-O1", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", f"-I{HARNESS}"]
    return compile_cpp(folder / "emulated.so", *flags, "-xc++", CSRC / "cuda_draw.cu")
