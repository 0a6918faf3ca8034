# SPDX-License-Identifier: Apache-2.0
"""Where things are in the checkout, and which device a build is for."""

import os
import shutil
import subprocess
import tomllib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
# Installed beside vllm: the judge and the auditor.
OWN_PACKAGES = ROOT / "vllm_verify", ROOT / "vllm_audit"
BUILD = ROOT / "build"
PATCHES = ROOT / "patches"
REQUIREMENTS = ROOT / "requirements"
WORK_TREE = ROOT / ".upstream"

DEVICES = ("cpu", "cuda")


class BuildError(Exception):
    """A failure whose message tells the user what to do."""


def pyproject() -> dict[str, Any]:
    return tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def target_device() -> str:
    device = os.environ.get("VLLM_TARGET_DEVICE") or ("cuda" if _has_gpu() else "cpu")
    if device not in DEVICES:
        raise BuildError(f"VLLM_TARGET_DEVICE is {device!r}; use cpu or cuda.")
    return device


def _has_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True)
    return listing.returncode == 0 and listing.stdout.startswith("GPU")


def read_requirements(text: str) -> list[str]:
    """The requirements in a pip requirements file, without comments and options."""
    lines = (line.partition("#")[0].strip() for line in text.splitlines())
    return [line for line in lines if line and not line.startswith("-")]


def own_requirements(name: str) -> list[str]:
    return read_requirements((REQUIREMENTS / name).read_text(encoding="utf-8"))
