# SPDX-License-Identifier: Apache-2.0
"""Compiles the fork's own native code, which takes seconds and needs no torch."""

import sys
from pathlib import Path

from . import system
from .project import BUILD, ROOT
from .shell import run, run_logged, say

LOG = BUILD / "own-kernels.log"


def build(device: str, build_dir: Path, prefix: Path) -> None:
    """Puts the libraries in prefix/vllm. Incremental if `build_dir` is reused."""
    if not (build_dir / "build.ninja").exists():
        system.require("g++", "python3-dev")
        say(f"Compiling the fork's kernels. Log: {LOG}")
        options = [
            "-GNinja",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DPython_EXECUTABLE={sys.executable}",
        ]
        if device == "cuda":
            options.append("-DVLLM_EXACT_DRAW_CUDA=ON")
            options.append(f"-DCMAKE_CUDA_COMPILER={system.find_nvcc()}")
        run("cmake", "--fresh", "-S", ROOT, "-B", build_dir, *options, quiet=True)
    run_logged("cmake", "--build", build_dir, log=LOG)
    run("cmake", "--install", build_dir, "--prefix", prefix, quiet=True)
