# SPDX-License-Identifier: Apache-2.0
"""Downloads and slow builds, kept outside the checkout and shared by all clones."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from .shell import say


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def entry(name: str) -> Path:
    if chosen := os.environ.get("VLLM_FORK_CACHE"):
        return Path(chosen).resolve() / name
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base) / "vllm-fork" / name


def cached(name: str, fill: Callable[[Path], None]) -> Path:
    """The cache's directory `name`, which `fill` writes if it is not there yet.

    One process fills it while others wait, and it appears whole or not at all.
    """
    directory = entry(name)
    if directory.is_dir():
        return directory
    directory.parent.mkdir(parents=True, exist_ok=True)
    with entry(f"{name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another process to finish {directory}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not directory.is_dir():
            partial = entry(f"{name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            fill(partial)
            partial.rename(directory)
    return directory
