# SPDX-License-Identifier: Apache-2.0
"""Validating on a server of real size: beside a bare prefill, and with memory full."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import orjson

from benchmarks.tables import print_table
from tests.support.servers import CHAT, VALIDATE, Server
from tests.support.traffic import Json
from tools.gpu_check import answers, model, servers
from tools.gpu_check.host import GIB, Host
from tools.gpu_check.load import post_all
from tools.gpu_check.outcomes import Outcome
from tools.gpu_check.servers import VALIDATIONS_AT_ONCE
from tools.gpu_check.throughput import MAIN_CASES, STOCK, TOP_P, span

_WITH_IDS: Json = {"return_token_ids": True}
# What takes the most memory to measure, under each draw.
_HEAVY: Json = TOP_P | _WITH_IDS | {"repetition_penalty": 1.1}
_DRAWS: tuple[Json, ...] = {}, STOCK, STOCK | {"seed": None}


@contextmanager
def _serve(host: Host, size: model.Size) -> Iterator[Server]:
    """vLLM chooses the batch, and gives the KV cache all the memory that it dares."""
    with (
        model.written(size) as folder,
        servers.serve(host, "ours", folder, *model.server_args(host), env={}) as server,
    ):
        yield server


def speed(host: Host) -> Outcome:
    size, outcome, rows, ratios = model.size_for(host), Outcome(), [], []
    tokens, at_once = size.batch * size.length, VALIDATIONS_AT_ONCE
    with _serve(host, size) as server:
        for name, fields, _ in MAIN_CASES:
            requests = answers.alike(size.batch, size.length, fields | _WITH_IDS)
            generated = post_all(server, CHAT, requests, size.batch)
            bodies = list(map(answers.to_validate, requests, generated.replies))
            prompts = list(map(_as_a_prompt, generated.replies))
            # To compile kernels.
            post_all(server, VALIDATE, bodies[:at_once], at_once)
            post_all(server, "/v1/completions", prompts[:at_once], at_once)
            validated = post_all(server, VALIDATE, bodies, at_once)
            prefilled = post_all(server, "/v1/completions", prompts, at_once)

            outcome.problems += answers.not_honest(validated.replies, "it")
            ratios.append(prefilled.seconds / validated.seconds)
            runs = generated, validated, prefilled
            rates = (f"{tokens / run.seconds:,.0f}" for run in runs)
            rows.append((name, *rates, f"{validated.api_seconds / tokens * 1e6:.0f}"))
    header = "Tokens/s", "Generating", "Validating", "A bare prefill"
    print_table((*header, "API µs a position"), rows)
    outcome.speed = f"{span(ratios)} of a bare prefill ({size.name})"
    outcome.notes.append(f"{len(rows) * size.batch} answers validated")
    return outcome


def _as_a_prompt(reply: bytes) -> Json:
    answer = orjson.loads(reply)
    ids = answer["prompt_token_ids"] + answer["choices"][0]["token_ids"]
    return {"prompt": ids, "max_tokens": 1, "temperature": 0}


def at_full_memory(host: Host) -> Outcome:
    size, outcome = model.size_for(host), Outcome()
    count = max(size.batch // 16, 1)
    long = [
        request
        for draw in _DRAWS
        for request in answers.alike(count, 5 * size.length, _HEAVY | draw)
    ]
    # With four choices each, it fills the largest batch that vLLM chooses.
    load = answers.alike(size.batch, size.length, _HEAVY | answers.PROCESSED | {"n": 4})
    with _serve(host, size) as server, ThreadPoolExecutor() as pool:
        bodies = answers.answer(server, long)
        # Validations get whole steps on an idle server, and a share beside others.
        results = answers.validate(server, bodies)
        loading = pool.submit(answers.answer, server, load)
        results += answers.validate(server, bodies)
        while not loading.done():
            results += answers.validate(server, bodies)
        results += answers.validate(server, loading.result()[:count])
        if host.cards:
            free, total = servers.ask_probe(server, "free_and_total_memory")
            _check_fullness(free, total, outcome)
    outcome.problems += answers.not_honest(results, "it")
    outcome.notes.append(f"{len(results)} validations, beside {4 * len(load)} answers")
    return outcome


def _check_fullness(free: int, total: int, outcome: Outcome) -> None:
    """torch keeps what it has used, so this is about the least that was ever free."""
    left = f"{free / GIB:.1f} of {total / GIB:.0f} GiB left free"
    if free > max(0.15 * total, 4 * GIB):
        outcome.problems.append(f"memory was not full: {left}")
    else:
        outcome.notes.append(left)
