# SPDX-License-Identifier: Apache-2.0
"""Watches inference providers: a gateway, a queue and a page. It needs no vLLM."""

from importlib import import_module
from typing import Any

__version__ = "1.0.0"


def __getattr__(name: str) -> Any:
    """`probe` is loaded on first use, so that no command pays for it."""
    if name == "probe":
        return import_module("vllm_audit.commands.from_python").probe
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
