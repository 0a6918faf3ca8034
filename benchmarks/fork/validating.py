# SPDX-License-Identifier: Apache-2.0
"""A validation beside stock `prompt_logprobs` of as many tokens, in the whole server's
CPU time. The model is nearly all vocabulary, so its layers hide neither's cost."""

import random
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.one_layer import cpu_timer, honest_validation, one_layer_server
from benchmarks.tables import print_table
from tests.support.servers import Json, Server
from tests.support.traffic import chat_request

_VOCABULARY, _LENGTH = 151_936, 256
_WIDTHS = 20, 1
_BARE: Json = {"inference_id": None}
_PENALTIES: Json = {
    "repetition_penalty": 1.1,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.2,
}
_SETTINGS: dict[str, Json] = {
    "greedy": {"temperature": 0},
    "temperature 1": {},
    "top_k 40": {"top_k": 40},
    "top_k 200": {"top_k": 200},
    "top_p 0.95": {"top_p": 0.95},
    "temperature 0.7, top_p 0.9": {"temperature": 0.7, "top_p": 0.9},
    "min_p 0.05": {"min_p": 0.05},
    "top_k 20, top_p 0.95": {"top_k": 20, "top_p": 0.95},
    "three penalties": _PENALTIES,
    "three penalties, top_p 0.95": _PENALTIES | {"top_p": 0.95},
    "bare, greedy": _BARE | {"temperature": 0},
    "bare, temperature 1": _BARE,
    "bare, top_p 0.95": _BARE | {"top_p": 0.95},
    "bare, three penalties": _BARE | _PENALTIES,
}


def _score(server: Server, ids: list[int], width: int) -> None:
    body = {"prompt": ids, "max_tokens": 1, "prompt_logprobs": width}
    server.post("/v1/completions", body).raise_for_status()


def rows(server: Server, rounds: int) -> list[tuple[str, ...]]:
    request = chat_request(
        random.Random(0),
        temperature=1.0,
        max_tokens=_LENGTH,
        ignore_eos=True,
        return_token_ids=True,
    )
    requests = [request | fields for fields in _SETTINGS.values()]
    responses = server.chat_all(requests)
    ids = responses[1]["prompt_token_ids"] + responses[1]["choices"][0]["token_ids"]
    work = {f"`prompt_logprobs: {n}`": partial(_score, server, ids, n) for n in _WIDTHS}
    validations = map(partial(honest_validation, server), requests, responses)
    every: list[Callable[[], object]] = [*work.values(), *validations]

    seconds = cpu_timer(server)
    # The first round compiles.
    _, *times = ([seconds(each)[1] for each in every] for _ in range(rounds + 1))
    table = np.array(times)
    ratios = (np.median(table / table[:, peer, None], 0) for peer in range(len(work)))
    columns = [*work, *_SETTINGS], np.median(table, 0), *ratios
    return [
        (name, f"{1e3 * median:.0f}", *(f"{ratio:.2f}" for ratio in own))
        for name, median, *own in zip(*columns, strict=True)
    ]


def run(rounds: int) -> None:
    # Stock's logprob functions are compiled, as they are by default.
    with one_layer_server(_VOCABULARY, env={"TORCHDYNAMO_DISABLE": "0"}) as server:
        peers = (f"times `prompt_logprobs: {n}`" for n in _WIDTHS)
        print_table((f"{_LENGTH} tokens", "ms", *peers), rows(server, rounds))
