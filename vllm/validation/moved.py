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
    """The modules that hold its names now."""
    renamed: dict[str, str]


def _to(*homes: str, **renamed: str) -> Move:
    return Move(homes, renamed)


_SERVER = "vllm.entrypoints.openai.validation"
_CHAT = f"{_SERVER}.routes.chat"
_ENGINE = "vllm.v1.deterministic"
_CORE = "vllm.validation"
_STAGE2 = f"{_CORE}.distance"

MOVED = {
    f"{_SERVER}.answer": _to(f"{_CORE}.wire.answer"),
    f"{_SERVER}.artifact": _to(f"{_CORE}.wire.artifact"),
    f"{_SERVER}.betting": _to(f"{_STAGE2}.evidence", f"{_STAGE2}.mean_bets"),
    f"{_SERVER}.case": _to(f"{_CORE}.wire.request"),
    f"{_SERVER}.digest": _to(f"{_CORE}.wire.digest"),
    f"{_SERVER}.document": _to(f"{_CORE}.wire.document"),
    f"{_SERVER}.gaps": _to(f"{_STAGE2}.gaps"),
    f"{_SERVER}.policy": _to(
        f"{_STAGE2}.policy", f"{_STAGE2}.mean_bets", f"{_STAGE2}.mean_fitting"
    ),
    f"{_SERVER}.protocol": _to(f"{_CORE}.result"),
    f"{_SERVER}.replay": _to(f"{_CORE}.replay", check_evidence="check_answer"),
    f"{_SERVER}.scores": _to(f"{_STAGE2}.one_position", f"{_STAGE2}.scores"),
    f"{_SERVER}.signature": _to(f"{_CORE}.wire.signature"),
    f"{_SERVER}.support": _to(f"{_STAGE2}.one_position", f"{_STAGE2}.kept_set"),
    f"{_SERVER}.verdicts": _to(f"{_CORE}.verdicts"),
    f"{_SERVER}.api_router": _to(f"{_SERVER}.routes.api_router", f"{_SERVER}.endpoint"),
    f"{_SERVER}.chat_fields": _to(f"{_CHAT}.fields", f"{_SERVER}.routes.fields"),
    f"{_SERVER}.enforced": _to(f"{_CHAT}.enforced"),
    f"{_SERVER}.rendering": _to(f"{_CHAT}.adapter"),
    f"{_SERVER}.route_guard": _to(f"{_SERVER}.routes.guard"),
    f"{_SERVER}.serving": _to(f"{_CHAT}.serving"),
    f"{_ENGINE}.admission": _to(f"{_ENGINE}.executing.admission"),
    f"{_ENGINE}.collector": _to(
        f"{_ENGINE}.transport.collector", EvidenceCollector="RecordCollector"
    ),
    f"{_ENGINE}.evidence": _to(
        f"{_ENGINE}.transport.records",
        EvidenceTensors="RecordTensors",
        StepEvidence="StepRecords",
    ),
    f"{_ENGINE}.header": _to(f"{_ENGINE}.executing.header"),
    f"{_ENGINE}.measure": _to(f"{_ENGINE}.measuring.measure"),
    f"{_ENGINE}.scorer": _to(f"{_ENGINE}.measuring.measurer"),
    f"{_ENGINE}.self_test": _to(f"{_ENGINE}.executing.self_test"),
    f"{_ENGINE}.shaping": _to(f"{_ENGINE}.measuring.shaping"),
}


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        move = MOVED[module.__name__]
        names: dict[str, Any] = {}
        for home in reversed(move.homes):
            names |= vars(importlib.import_module(home))
        names |= {old: names[new] for old, new in move.renamed.items()}
        vars(module).update({k: v for k, v in names.items() if not k.startswith("__")})


_FINDER = _OldPaths()


def keep_old_paths() -> None:
    """Called by each package that has lost a module."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)
