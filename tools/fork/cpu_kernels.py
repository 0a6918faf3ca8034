# SPDX-License-Identifier: Apache-2.0
"""Compiles upstream's CPU kernels: the one slow step, so its result is cached."""

import importlib.metadata
import os
import platform
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import cache, series, system
from .project import BuildError, own_requirements
from .release import Release
from .series import Patch
from .shell import run, run_logged, say

SOURCES = ("CMakeLists.txt", "cmake/", "csrc/")
TORCH_CONFIG = Path(__file__).with_name("TorchConfig.cmake")


def torch_requirement() -> str:
    return next(r for r in own_requirements("cpu.in") if r.startswith("torch=="))


def cache_name(release: Release, patches: Sequence[Patch]) -> str:
    """Changes with what the binaries depend on, and with nothing else."""
    key = cache.digest(
        "".join(patch.diff(SOURCES) for patch in patches),
        torch_requirement(),
        TORCH_CONFIG.read_text(),
        *_settings().values(),
        *platform.libc_ver(),
    )
    return f"cpu-kernels-{release.version}-{platform.machine()}-{key}"


def is_cached(release: Release, patches: Sequence[Patch]) -> bool:
    return cache.entry(cache_name(release, patches)).is_dir()


def build(release: Release, patches: Sequence[Patch]) -> Path:
    """A directory with the libraries under vllm/."""
    system.require("g++", "libnuma-dev", "python3-dev")
    return cache.cached(
        cache_name(release, patches), lambda prefix: _compile(release, patches, prefix)
    )


def _settings() -> dict[str, str]:
    return {
        "VLLM_CPU_LITE": "1",
        "VLLM_CPU_HEAD_DIMS": os.environ.get("VLLM_CPU_HEAD_DIMS", "64,128"),
    }


def _compile(release: Release, patches: Sequence[Patch], prefix: Path) -> None:
    _check_torch()
    log = cache.entry(f"{cache_name(release, patches)}.log")
    say(f"Compiling vLLM's CPU kernels (a few minutes, once per machine). Log: {log}")
    kernels = "_C_AVX2" if platform.machine() == "x86_64" else "_C"
    targets = (kernels, "spinloop", "fs_io_C")
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "source"), Path(scratch, "out")
        for file in release.source_files(SOURCES):
            file.write_under(source)
        series.apply(patches, source, SOURCES)
        options = (
            "-GNinja",
            "-DCMAKE_BUILD_TYPE=Release",
            "-DVLLM_TARGET_DEVICE=cpu",
            f"-DVLLM_PYTHON_EXECUTABLE={sys.executable}",
            f"-DTorch_DIR={TORCH_CONFIG.parent}",
        )
        run("cmake", "-S", source, "-B", out, *options, env=_settings(), quiet=True)
        build = ("--build", out, "-j", jobs, "--target", *targets)
        run_logged("cmake", *build, log=log, env=_settings())
        for target in targets:
            install = ("--install", out, "--prefix", prefix, "--component", target)
            run("cmake", *install, quiet=True)


def _check_torch() -> None:
    """Kernels built on another torch would be cached under this one's key."""
    try:
        found = "torch==" + importlib.metadata.version("torch").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        found = "no torch"
    if found != torch_requirement():
        raise BuildError(f"The CPU build needs {torch_requirement()}; found {found}.")
