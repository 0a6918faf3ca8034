# SPDX-License-Identifier: Apache-2.0
"""Real engines. Each serves some weights under the name of the model that is sold."""

import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from examples.quantised_copy import save_quantised
from tests.support.other_engines import save_gguf
from tests.support.servers import Json, Server, running, serve

MOST_LOGPROBS = 64


@dataclass(frozen=True)
class LlamaCpp:
    model: str
    kind: str

    def serve(self, sold: str, cache: Path) -> AbstractContextManager[Server]:
        name = f"{Path(self.model).name}-{self.kind}.gguf"
        command = (
            *("llama-server", "--model", str(_made(cache / name, self._save))),
            *("--alias", sold, "--offline", "--jinja", "--cache-ram", "0"),
            *("--parallel", "8", "--ctx-size", "4096", "--threads", "1"),
            *("--device", "none"),  # Its BLAS is slow on short prompts.
        )
        return running(command, {"OMP_NUM_THREADS": "1"}, "/health")

    def _save(self, path: Path) -> None:
        whole = path.with_name(f"{Path(self.model).name}.gguf")
        _made(whole, partial(save_gguf, self.model))
        command = "llama-quantize", str(whole), str(path), self.kind, "1"
        subprocess.run(command, check=True, capture_output=True)


@dataclass(frozen=True)
class Vllm:
    """The fork, which answers a request with no `inference_id` as stock vLLM does."""

    model: str
    dtype: str = "float32"
    rounded_as: str | None = None

    def serve(
        self, sold: str, cache: Path, validates: bool = False
    ) -> AbstractContextManager[Server]:
        model = self.model
        if kind := self.rounded_as:
            save = partial(save_quantised, model, kind)
            model = str(_made(cache / f"{Path(model).name}-{kind}", save))
        return serve(
            *("--dtype", self.dtype, "--served-model-name", sold),
            *("--max-logprobs", str(MOST_LOGPROBS)),
            model=model,
            env={"VLLM_VALIDATION_SELF_CHECK": str(int(validates))},
        )


Engine = LlamaCpp | Vllm


def prefill(
    server: Server, messages: list[Json], tokens: list[int], count: int
) -> list[dict[int, float]]:
    """vLLM's logprobs of each token of an answer, and of the likeliest in its place."""
    prompt = server.post("/tokenize", {"messages": messages}).json()["tokens"]
    request = {"prompt": prompt + tokens, "max_tokens": 1, "prompt_logprobs": count}
    (choice,) = server.chat(request)["choices"]
    return [
        {int(token): entry["logprob"] for token, entry in row.items()}
        for row in choice["prompt_logprobs"][len(prompt) :]
    ]


def _made(path: Path, save: Callable[[Path], None]) -> Path:
    """Under another name until it is whole, so that a run may be interrupted."""
    if not path.exists():
        save(unfinished := path.with_name(f"{path.name}.part"))
        unfinished.rename(path)
    return path
