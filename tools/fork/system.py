# SPDX-License-Identifier: Apache-2.0
"""Installs missing system packages where it can, and names them where it cannot."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

from . import cache
from .project import BuildError
from .shell import find_program, run, say


def require(*packages: str) -> None:
    """Takes Debian's names for packages in `_IS_PRESENT`."""
    missing = [name for name in packages if not _IS_PRESENT[name]()]
    if missing and _can_use_apt():
        _apt_install(missing)
        missing = [name for name in missing if not _IS_PRESENT[name]()]
    if missing:
        raise BuildError(
            "Missing system packages. On Debian or Ubuntu:\n"
            f"    sudo apt-get install {' '.join(missing)}"
        )


def require_go() -> None:
    """Without apt, takes conda-forge's Go and links it into this environment."""
    conda = find_program("micromamba") or find_program("conda")
    if _IS_PRESENT["golang-go"]() or _can_use_apt() or not conda:
        require("golang-go")
        return
    prefix = cache.entry("go")
    if not (prefix / "bin/go").exists():
        channel = ("--override-channels", "--channel=conda-forge")
        run(conda, "create", "--yes", "--prefix", prefix, *channel, "go-nocgo")
    for name in ("go", "gofmt"):
        link = Path(sysconfig.get_path("scripts"), name)
        link.unlink(missing_ok=True)
        link.symlink_to(prefix / "bin" / name)


def find_nvcc() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    nvcc = (
        os.environ.get("CUDACXX")
        or shutil.which("nvcc")
        or shutil.which("nvcc", path=toolkit)
    )
    if nvcc is None:
        raise BuildError(
            "The CUDA build needs nvcc. Install the CUDA toolkit and set CUDA_HOME, "
            "or set VLLM_TARGET_DEVICE=cpu."
        )
    return nvcc


def _compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "c++").split()[0])


def _has_header(name: str) -> bool:
    if not (compiler := _compiler()):
        return False
    command = [compiler, "-E", "-x", "c++", "-include", name, os.devnull]
    return subprocess.run(command, capture_output=True).returncode == 0


_IS_PRESENT = {
    "git": lambda: shutil.which("git") is not None,
    "chromium": lambda: shutil.which("chromium") is not None,
    "postgresql": lambda: any(Path("/usr/lib/postgresql").glob("*/bin/initdb")),
    "g++": lambda: _compiler() is not None,
    "golang-go": lambda: all(map(find_program, ("go", "gofmt"))),
    "libnuma-dev": lambda: _has_header("numa.h"),
    "python3-dev": lambda: Path(sysconfig.get_path("include"), "Python.h").exists(),
}


def _can_use_apt() -> bool:
    return os.geteuid() == 0 and shutil.which("apt-get") is not None


def _apt_install(packages: list[str]) -> None:
    say(f"Installing {', '.join(packages)}")
    env = {"DEBIAN_FRONTEND": "noninteractive"}
    install = ("install", "--yes", "--no-install-recommends", *packages)
    try:
        run("apt-get", *install, env=env, quiet=True)
    except BuildError:  # The package lists may be absent or old.
        run("apt-get", "update", quiet=True)
        run("apt-get", *install, env=env, quiet=True)
