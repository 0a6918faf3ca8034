# SPDX-License-Identifier: Apache-2.0
"""A live server whose model is one narrow random layer, so nearly all vocabulary."""

import ctypes
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.answers import EOS
from tests.support.servers import VALIDATE, Json, Server, serve
from tests.support.tiny_llama import save_tiny_tokenizer

_HIDDEN_SIZE = 64
# So flat that every position lists 65 entries at temperature 1.
_LOGIT_SPREAD = 4
_FIRST_WORD = 300  # The special tokens and single bytes come before it.
_NUM_WORDS = 49_152  # Of SmolLM2's tokenizer.


@contextmanager
def one_layer_server(
    vocab_size: int, *args: str, env: Mapping[str, str] | None = None
) -> Iterator[Server]:
    config = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=_HIDDEN_SIZE,
        intermediate_size=_HIDDEN_SIZE,
        num_attention_heads=1,
        num_hidden_layers=1,
        max_position_embeddings=4096,
        eos_token_id=EOS,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config).requires_grad_(False)
    head = model.lm_head.weight.normal_(std=_LOGIT_SPREAD / _HIDDEN_SIZE**0.5)
    # Ids that are not words stay in the tail.
    head[:_FIRST_WORD] /= 2
    head[_NUM_WORDS:] /= 2
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        save_tiny_tokenizer(Path(folder), vocab_size)
        common = "--max-model-len", "4096", "--no-enable-prefix-caching"
        with serve(*common, *args, model=folder, env=env) as server:
            yield server


def validation_body(request: Json, response: Json) -> bytes:
    body: Json = {"request": request, "response": response}
    if request["inference_id"] is None:
        body["draw"] = "vllm"
    return json.dumps(body, separators=(",", ":")).encode()


def honest_validation(
    server: Server, request: Json, response: Json
) -> Callable[[], None]:
    body = validation_body(request, response)

    def validate() -> None:
        reply = server.send("POST", VALIDATE, data=body)
        if reply.json().get("verdict") != "honest":
            raise RuntimeError(f"The answer was not found honest: {reply.text}")

    return validate


def cpu_timer(server: Server) -> Callable[[Callable[[], object]], np.ndarray]:
    """It gives the CPU seconds that some work takes in the API process, and in all."""
    clocks = list(map(_cpu_clock, (process.pid for process in server.processes())))

    def seconds(work: Callable[[], object]) -> np.ndarray:
        before = np.array(list(map(time.clock_gettime, clocks)))
        work()
        time.sleep(0.005)  # The server tidies up after it has replied.
        spent = np.array(list(map(time.clock_gettime, clocks))) - before
        return np.array([spent[0], spent.sum()])

    return seconds


def _cpu_clock(pid: int) -> int:
    """psutil's times are in hundredths of a second."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise ProcessLookupError(pid)
    return clock.value
