# SPDX-License-Identifier: Apache-2.0
"""The judge's CPU time and memory on lists of 20, beside a `json.loads` of them."""

import json
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benchmarks.bare.lists import VOCAB_SIZE, judge_by, lists_of, response_of
from benchmarks.tables import print_table
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.samplers import noises

_COLUMNS, _PROMPT, _SEED = 256, [1, 2, 3], 7


def _seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def _row(length: int, follows_seed: bool, has_fit: bool) -> list[object]:
    rng = np.random.default_rng(0)
    logits = torch.from_numpy(2 * rng.exponential(size=(length, _COLUMNS))).float()
    ids = np.arange(_COLUMNS) + rng.integers(VOCAB_SIZE - _COLUMNS, size=(length, 1))
    (noise,) = noises("v2", _SEED + (not follows_seed), len(_PROMPT), ids, VOCAB_SIZE)
    columns = (logits + torch.from_numpy(noise)).argmax(1, keepdim=True)
    tokens = np.take_along_axis(ids, columns.numpy(), 1)[:, 0].tolist()
    lists = lists_of(logits, ids, columns, 20)
    body = {
        "request": {"seed": _SEED, "temperature": 1},
        "response": response_of(tokens, _PROMPT),
        "draw": "vllm",
        "fallback": "any",
        "per_position": has_fit,
    }
    judge = partial(judge_by, lists, _PROMPT, body, PRODUCTION)
    rows = zip(lists.ids.tolist(), lists.logprobs.tolist(), strict=True)
    reply = json.dumps(
        [{i: {"logprob": v} for i, v in zip(*row, strict=True)} for row in rows]
    )
    seconds, peer = (_seconds(work, 3) for work in (judge, partial(json.loads, reply)))
    tracemalloc.start()
    verdict, peak = judge().verdict, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [
        *("stock vLLM" if follows_seed else "another seed", "yes" if has_fit else "no"),
        *(f"{length:,}", verdict),
        *(f"{length / seconds:,.0f}", f"{seconds / peer:.1f}", f"{peak / length:,.0f}"),
    ]


def main() -> None:
    header = "Executor", "`per_position`", "Tokens", "Verdict", "Positions a second"
    rows = (
        _row(length, follows_seed, has_fit)
        for follows_seed in (True, False)
        for has_fit in (False, True)
        for length in (64, 512, 4096, 32768)
    )
    print_table((*header, "Against `json.loads`", "Peak bytes a position"), rows)


if __name__ == "__main__":
    main()
