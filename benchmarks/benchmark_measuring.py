# SPDX-License-Identifier: Apache-2.0
"""What measuring costs, on a vocabulary of 151,936.

First the engine's part alone, for one chunk of logits. Then whole validations on a live
server whose model is nearly all vocabulary, beside stock `prompt_logprobs`.

    python -m benchmarks.benchmark_measuring
"""

import argparse
import random
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benchmarks.benchmark_sampler_step import VOCABULARY, best_milliseconds
from benchmarks.one_layer import cpu_timer, honest_validation, one_layer_server
from benchmarks.tables import print_table
from tests.support.logit_cases import typical_logits
from tests.support.measured import CASES, Prefill, peak_bytes
from tests.support.servers import Json, Server
from tests.support.traffic import chat_request
from vllm.v1.deterministic.measuring.memory import CHUNK_POSITIONS

_LENGTH = 256
_ANSWERS: dict[str, Json] = {
    "bare": {"inference_id": None, "return_token_ids": True},
    "contract": {},
    "contract, top_p 0.95": {"top_p": 0.95},
}


def chunk_row(case: str, logits: torch.Tensor) -> tuple[str, ...]:
    worst = Prefill(case, *logits.shape)
    peak = peak_bytes(lambda: worst.measure(lambda _: logits.clone()))
    usual = Prefill(case, len(logits), VOCABULARY, is_worst=False)
    scratch, logprobs = logits.clone(), logits.float()
    steps: list[Callable[[], object]] = [
        lambda: usual.measure(lambda _: scratch.copy_(logits)),
        lambda: scratch.copy_(logits),
        lambda: torch.log_softmax(logits, 1, torch.float32, out=logprobs),
    ]
    ours, copying, peer = best_milliseconds(steps, 0.5)
    ours -= copying
    chunks = peak / logprobs.nbytes
    return case, f"{ours / len(logits):.2f}", f"{ours / peer:.1f}", f"{chunks:.2f}"


def served_rows(server: Server, rounds: int) -> list[tuple[str, ...]]:
    rng, work = random.Random(0), {}
    for name, fields in _ANSWERS.items():
        request = chat_request(
            rng, temperature=1.0, max_tokens=_LENGTH, ignore_eos=True
        )
        response = server.chat(request := request | fields)
        work[f"validating, {name}"] = honest_validation(server, request, response)
        if name == "bare":
            ids = response["prompt_token_ids"] + response["choices"][0]["token_ids"]

    def score(width: int) -> None:
        body = {"prompt": ids, "max_tokens": 1, "prompt_logprobs": width}
        server.post("/v1/completions", body).raise_for_status()

    work = {f"`prompt_logprobs: {n}`": partial(score, n) for n in (20, 1)} | work
    seconds = cpu_timer(server)
    # The first round compiles.
    _, *times = (
        [seconds(each)[1] for each in work.values()] for _ in range(rounds + 1)
    )
    table = np.array(times)
    ratios = (np.median(table / table[:, peer, None], 0) for peer in (0, 1))
    return [
        (name, f"{1e3 * median:.0f}", *(f"{ratio:.2f}" for ratio in own))
        for name, median, *own in zip(work, np.median(table, 0), *ratios, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    logits = typical_logits(CHUNK_POSITIONS, VOCABULARY).to(getattr(torch, args.dtype))
    print_table(
        ("measuring", "ms a position", "in `log_softmax` calls", "peak, in chunks"),
        [chunk_row(case, logits) for case in CASES],
    )
    if args.rounds:
        # Stock's logprob functions are compiled, as they are by default.
        env = {"TORCHDYNAMO_DISABLE": "0"}
        with one_layer_server(VOCABULARY, "--dtype", args.dtype, env=env) as server:
            rows = served_rows(server, args.rounds)
        print_table((f"{_LENGTH} tokens", "ms", "ratio to 20", "ratio to 1"), rows)


if __name__ == "__main__":
    main()
