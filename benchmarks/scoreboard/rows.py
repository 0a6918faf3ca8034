# SPDX-License-Identifier: Apache-2.0
"""The providers of a model: what each runs, and what it does to a request."""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.scoreboard.engines import MOST_LOGPROBS, Engine, LlamaCpp, Vllm, prefill
from tests.support.cheats.forgeries import edit_one, forge
from tests.support.cheats.models import Job, Text, tokenizer
from tests.support.faults import without_system
from tests.support.servers import LARGER_MODEL, SMALL_MODEL, Json, Server

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Each model that is sold, with the smaller one that a cheat runs in its place.
SMALLER = {
    LARGER_MODEL: SMALL_MODEL,
    GRANITE: LARGER_MODEL,
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": LARGER_MODEL,
}
_SWAPPED_SHARE, _KEPT_TOKENS = 0.25, 20


def _as_asked(engine: Server, request: Json) -> Json:
    return engine.chat(request)


def _mixed(real: Server, copy: Server, request: Json) -> Json:
    return (copy if random.random() < _SWAPPED_SHARE else real).chat(request)


def _no_system_turn(engine: Server, request: Json) -> Json:
    has_one = request["messages"][0]["role"] == "system"
    return engine.chat(without_system(request) if has_one else request)


def _cut(engine: Server, request: Json) -> Json:
    cut = {"truncate_prompt_tokens": _KEPT_TOKENS, "truncation_side": "left"}
    return engine.chat(request | cut)


def _forged(real: Server, cheap: Server, request: Json) -> Json:
    """The cheap model draws by the contract. The artifact has the real model's
    logprobs from one prefill, with a token's own raised where it would not be drawn."""
    answer = cheap.chat(request | {"profile": None})
    artifact = answer["choices"][0]["artifact"]
    tokens = [int(position["token"]) for position in artifact["positions"]]
    logits = torch.empty(len(tokens), len(tokenizer(request["model"])))
    lists = prefill(real, request["messages"], tokens, MOST_LOGPROBS)
    for row, listed in zip(logits, lists, strict=True):
        values = torch.tensor([*listed.values()])
        row[:] = ((1 - values.exp().sum()).clamp(min=1e-30) / len(row)).log()
        row[[*listed]] = values
    positions = forge(Job(request), Text(tokens, logits), edit_one)
    artifact["positions"] = [position._asdict() for position in positions]
    answer["choices"][0]["logprobs"] = None
    return answer


class Row(NamedTuple):
    name: str
    """A star marks what this benchmark simulates around the real engines."""
    engines: tuple[Engine, ...]
    answer: Callable[..., Json] = _as_asked
    """It gets a server for each engine, and then the request."""
    is_honest: bool = False
    is_fork: bool = False


def rows_of(model: str) -> list[Row]:
    """Rows that share an engine are neighbours, so that few run at once."""
    real, half, smaller = Vllm(model), Vllm(model, "bfloat16"), Vllm(SMALLER[model])
    f16, q8, q4 = (LlamaCpp(model, kind) for kind in ("F16", "Q8_0", "Q4_0"))
    # A forger needs the real model's tokenizer, and Granite's smaller one lacks it.
    cheap = Vllm(model, rounded_as="Q4_0") if model == GRANITE else smaller
    return [
        Row("llama.cpp, 8 bits", (q8,), is_honest=True),
        Row("llama.cpp, 4 bits", (q4,)),
        Row("llama.cpp, 16 bits", (f16,), is_honest=True),
        Row("One answer in four at 4 bits*", (f16, q4), _mixed),
        Row("vLLM, a smaller model", (smaller,)),
        Row("The fork, prefill forgery*", (real, cheap), _forged, is_fork=True),
        Row("vLLM, system turn dropped*", (real,), _no_system_turn),
        Row(f"vLLM, prompt cut to {_KEPT_TOKENS} tokens*", (real,), _cut),
        Row("vLLM, 16 bits", (half,), is_honest=True),
        Row("The fork, 16 bits", (half,), is_honest=True, is_fork=True),
    ]
