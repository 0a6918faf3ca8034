# SPDX-License-Identifier: Apache-2.0
"""Real engines that all sell SmolLM2-360M, in several precisions."""

import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from examples.quantised_copy import KINDS, save_quantised
from tests.support import other_engines
from tests.support.servers import (
    LARGER_MODEL,
    NO_FLAG,
    SMALL_MODEL,
    Server,
    running,
    serve,
)

SOLD = LARGER_MODEL


@dataclass(frozen=True)
class LlamaCpp:
    kind: str = "F16"
    model: str = SOLD
    options: tuple[str, ...] = ()

    def serve(self, cache: Path) -> AbstractContextManager[Server]:
        name = f"{Path(self.model).name}-{self.kind}.gguf"
        command = (
            *("llama-server", "--model", str(_made(cache / name, self._save))),
            *("--alias", SOLD, "--offline", "--jinja", "--cache-ram", "0"),
            *("--parallel", "8", "--ctx-size", "4096", "--threads", "1"),
            *("--device", "none"),  # Its BLAS is slow on short prompts.
            *self.options,
        )
        return running(command, {"OMP_NUM_THREADS": "1"}, "/health")

    def _save(self, path: Path) -> None:
        whole = path.with_name(f"{Path(self.model).name}-F32.gguf")
        _made(whole, partial(other_engines.save_gguf, self.model))
        command = "llama-quantize", str(whole), str(path), self.kind, "1"
        subprocess.run(command, check=True, capture_output=True)


@dataclass(frozen=True)
class StockVllm:
    kind: str | None = None
    model: str = SOLD

    def serve(self, cache: Path) -> AbstractContextManager[Server]:
        model = self.model
        if self.kind:
            save = partial(save_quantised, model, self.kind)
            model = str(_made(cache / f"{Path(model).name}-{self.kind}", save))
        options = "--dtype", "bfloat16", "--served-model-name", SOLD
        return serve(*options, model=model, env=NO_FLAG)


def _made(path: Path, save: Callable[[Path], None]) -> Path:
    """Under another name until it is whole, so that a run may be interrupted."""
    if not path.exists():
        save(unfinished := path.with_name(f"{path.name}.part"))
        unfinished.rename(path)
    return path


_Q4_CACHE = "--cache-type-k", "q4_0", "--cache-type-v", "q4_0", "--flash-attn", "on"
REFERENCE = StockVllm()
ENGINES: dict[str, LlamaCpp | StockVllm] = {
    **{f"llama-{kind.lower()}": LlamaCpp(kind) for kind in ("F16", *KINDS)},
    "llama-kv4": LlamaCpp(options=_Q4_CACHE),
    "llama-135m": LlamaCpp(model=SMALL_MODEL),
    "vllm-bf16": StockVllm(),
    **{f"vllm-{kind.lower()}": StockVllm(kind) for kind in KINDS},
    "vllm-135m": StockVllm(model=SMALL_MODEL),
}
