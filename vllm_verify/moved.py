# SPDX-License-Identifier: Apache-2.0
"""Keeps released modules importable at the paths that they had."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple


class Move(NamedTuple):
    homes: tuple[str, ...]
    """The modules that hold its names now. The first that has a name gives it."""
    renamed: dict[str, str]


def to(*homes: str, **renamed: str) -> Move:
    return Move(homes, renamed)


def each(old: str, new: str, names: str) -> dict[str, Move]:
    """For modules that went from one package to another."""
    return {f"{old}.{name}": to(f"{new}.{name}") for name in names.split()}


class OldPaths(MetaPathFinder, Loader):
    def __init__(self, moved: dict[str, Move]) -> None:
        self._moved = moved

    def keep(self) -> None:
        """Called by each package that has lost a module."""
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in self._moved else None

    def exec_module(self, module: ModuleType) -> None:
        move = self._moved[module.__name__]
        if len(move.homes) == 1 and not move.renamed:
            sys.modules[module.__name__] = importlib.import_module(*move.homes)
            return
        names: dict[str, Any] = {}
        for home in reversed(move.homes):
            names |= vars(importlib.import_module(home))
        names |= {old: names[new] for old, new in move.renamed.items()}
        vars(module).update({k: v for k, v in names.items() if not k.startswith("__")})
