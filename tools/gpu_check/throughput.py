# SPDX-License-Identifier: Apache-2.0
"""Serving beside stock vLLM, and validating beside a bare prefill.

Stock is this build with the flag off. The servers take turns, so one has to fit.
"""

import random
import tempfile
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import orjson

from benchmarks.tables import print_table
from tests.support.servers import CHAT, VALIDATE, Server
from tests.support.traffic import Json, chat_request
from tools.gpu_check.load import post_all
from tools.gpu_check.model import Size, serve_model, write_model

_FLAT: Json = {"temperature": 1.0}
_TOP_P: Json = {"temperature": 1.0, "top_p": 0.95}
_TOP_K: Json = {"temperature": 0.7, "top_k": 20}
_STREAM: Json = {"stream": True}
_STOCK: Json = {"inference_id": None}


class Case(NamedTuple):
    name: str
    fields: Json
    is_alone: bool = False


_VALIDATED = Case("temperature 1", _FLAT), Case("temperature 0.7, top_k 20", _TOP_K)
_SERVED = (
    *_VALIDATED,
    Case("temperature 1, top_p 0.95", _TOP_P),
    Case("streamed, temperature 1", _STREAM | _FLAT),
    Case("streamed, top_k 20", _STREAM | _TOP_K),
    Case(
        "streamed, top_k 20, `top_logprobs: 5` on both",
        _STREAM | _TOP_K | {"logprobs": True, "top_logprobs": 5},
    ),
    Case("one stream alone, top_p 0.95", _STREAM | _TOP_P, is_alone=True),
    Case("temperature 1, no `inference_id` on either", _FLAT | _STOCK),
)


class Rate(NamedTuple):
    tokens_a_second: float
    api_us: float


def measure(
    steps: Collection[str], size: Size, server_args: Sequence[str]
) -> dict[str, bool]:
    """Print each step's table, and return whether it passed."""
    passed = {}
    with tempfile.TemporaryDirectory() as name:
        write_model(folder := Path(name), size)
        if "serving" in steps:
            with serve_model(folder, size, server_args, flag=False) as server:
                stock = [_serve(server, size, case, _STOCK) for case in _SERVED]
        with serve_model(folder, size, server_args, flag=True) as server:
            if "serving" in steps:
                ours = [_serve(server, size, case, {}) for case in _SERVED]
                _print_serving(stock, ours)
                passed["serving"] = True  # A request that fails raises.
            if "validation" in steps:
                passed["validation"] = _check_validation(server, size)
    return passed


def _requests(count: int, length: int, fields: Json) -> list[Json]:
    rng = random.Random(0)
    return [
        chat_request(rng, **fields, max_tokens=length, ignore_eos=True)
        for _ in range(count)
    ]


def _serve(server: Server, size: Size, case: Case, more: Json) -> Rate:
    count, fields = 1 if case.is_alone else size.batch, case.fields | more
    post_all(server, CHAT, _requests(count, 4, fields), count)  # To compile kernels.
    requests = _requests(count, size.length, fields)
    waves = [post_all(server, CHAT, requests, count)[:2] for _ in range(size.rounds)]
    seconds, api_seconds = map(sum, zip(*waves, strict=True))
    tokens = size.rounds * count * size.length
    return Rate(tokens / seconds, api_seconds / tokens * 1e6)


def _print_serving(stock: list[Rate], ours: list[Rate]) -> None:
    print_table(
        ("Requests", "Stock tokens/s", "Ours", "API µs a token, stock and ours"),
        (
            (
                case.name,
                f"{peer.tokens_a_second:,.0f}",
                f"{rate.tokens_a_second / peer.tokens_a_second:.0%}",
                f"{peer.api_us:.0f}, {rate.api_us:.0f}",
            )
            for case, peer, rate in zip(_SERVED, stock, ours, strict=True)
        ),
    )


def _check_validation(server: Server, size: Size) -> bool:
    """Every answer is this server's own, so none may be called fraud."""
    rows, has_fraud = [], False
    tokens, at_once = size.batch * size.length, size.validations_at_once
    for name, fields, _ in _VALIDATED:
        requests = _requests(
            size.batch, size.length, fields | {"return_token_ids": True}
        )
        generated = post_all(server, CHAT, requests, size.batch)
        answers = list(map(orjson.loads, generated.replies))
        whole = (a["prompt_token_ids"] + a["choices"][0]["token_ids"] for a in answers)
        prompts = [{"prompt": ids, "max_tokens": 1, "temperature": 0} for ids in whole]
        bodies = [
            {"request": request, "response": answer}
            for request, answer in zip(requests, answers, strict=True)
        ]
        post_all(server, VALIDATE, bodies[:at_once], at_once)  # To compile kernels.
        validated = post_all(server, VALIDATE, bodies, at_once)
        prefilled = post_all(server, "/v1/completions", prompts, at_once)

        verdicts = Counter(orjson.loads(v)["verdict"] for v in validated.replies)
        has_fraud |= "fraud" in verdicts
        runs = generated, validated, prefilled
        rows.append(
            (
                name,
                *(f"{tokens / run.seconds:,.0f}" for run in runs),
                f"{validated.api_seconds / tokens * 1e6:.0f}",
                ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()),
            )
        )
    rates = "Generating", "Validating", "A bare prefill"
    print_table(("Tokens/s", *rates, "API µs a position", "Verdicts"), rows)
    return not has_fraud
