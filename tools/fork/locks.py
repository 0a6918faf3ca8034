# SPDX-License-Identifier: Apache-2.0
"""The locked development dependencies: requirements/cpu.txt and cuda.txt."""

import sys
import tempfile
from pathlib import Path

from . import cache, package_index
from .distribution import Distribution
from .project import BUILD, REQUIREMENTS, own_requirements, read_requirements
from .shell import run, run_logged, say

LOG = BUILD / "packages.log"
_HEADER = "# Written by `make lock` from the .in files and upstream's requirements.\n"


def install(device: str) -> None:
    """Installs the lock into the running environment, unless that is done."""
    lock = REQUIREMENTS / f"{device}.txt"
    stamp = Path(sys.prefix, "installed-lock")
    wanted = cache.digest(lock.read_text())
    if stamp.exists() and stamp.read_text() == wanted:
        return
    say(f"Installing requirements/{lock.name}. Log: {LOG}")
    uv = next(pin for pin in own_requirements(lock.name) if pin.startswith("uv=="))
    run(sys.executable, "-m", "pip", "install", uv, quiet=True)
    # As overrides, the pins also win over the triton that a CUDA torch asks for.
    _uv_pip("install", "--requirements", lock.name, "--overrides", lock.name)
    stamp.write_text(wanted)


def update(distribution: Distribution) -> None:
    """Resolves the lock again, keeping each pin that still fits."""
    lock = REQUIREMENTS / f"{distribution.device}.txt"
    wanted = distribution.requirements()[""] + own_requirements("dev.in")
    is_cpu = distribution.device == "cpu"
    overriding = own_requirements("cpu-dev.in") if is_cpu else []
    with tempfile.TemporaryDirectory() as scratch:
        source, overrides = Path(scratch, "in.txt"), Path(scratch, "overrides.txt")
        source.write_text("\n".join(wanted))
        overrides.write_text("\n".join(overriding))
        _uv_pip(
            *("compile", "--quiet", "--python-version=3.11", "--no-annotate"),
            *(source, "--overrides", overrides, "--output-file", lock),
        )
    pins = read_requirements(lock.read_text())
    if is_cpu:
        # Fit whichever flavour of torch an index offers. It pins its own libraries.
        pins = [p.removesuffix("+cpu") for p in pins if not _is_cuda_library(p)]
    lock.write_text(_HEADER + "".join(f"{pin}\n" for pin in pins))


def _is_cuda_library(pin: str) -> bool:
    return pin.startswith(("nvidia-", "cuda-"))


def _uv_pip(*args: str | Path) -> None:
    command = ("-m", "uv", "pip", *args, "--python", sys.executable)
    env = package_index.uv_environment()
    run_logged(sys.executable, *command, log=LOG, cwd=REQUIREMENTS, env=env)
