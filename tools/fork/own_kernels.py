# SPDX-License-Identifier: Apache-2.0
"""Compiles the fork's own native code, which takes seconds and needs no torch."""

import sys
from pathlib import Path

from . import system
from .project import ROOT
from .shell import run


def build(device: str, build_dir: Path, prefix: Path) -> None:
    """Puts the libraries in prefix/vllm. Incremental if `build_dir` is reused."""
    if not (build_dir / "build.ninja").exists():
        system.require("g++", "python3-dev")
        options = [
            "-GNinja",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DPython_EXECUTABLE={sys.executable}",
        ]
        if device == "cuda":
            options.append("-DVLLM_EXACT_DRAW_CUDA=ON")
            options.append(f"-DCMAKE_CUDA_COMPILER={system.find_nvcc()}")
        run("cmake", "--fresh", "-S", ROOT, "-B", build_dir, *options, quiet=True)
    run("cmake", "--build", build_dir, quiet=True)
    run("cmake", "--install", build_dir, "--prefix", prefix, quiet=True)
