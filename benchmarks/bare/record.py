# SPDX-License-Identifier: Apache-2.0
"""Saves one engine's honest answers from SmolLM2-135M-Instruct, as JSON Lines."""

import argparse
import json
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tests.support.other_engines import generate_with_transformers, serve_llama_cpp
from tests.support.servers import GPU_RUNNER, NO_FLAG, serve
from tests.support.traffic import COMMON_SAMPLING, Json, chat_request, stock_requests

Answers = list[tuple[Json, Json]]
NGRAM = {"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_max": 3}


def from_vllm(*args: str, env: Json, count: int, longest: int) -> Answers:
    requests = stock_requests("stock", count, longest)
    with serve(*args, env=NO_FLAG | env) as server:
        return list(zip(requests, server.chat_all(requests), strict=True))


def _portable_requests(count: int, longest: int) -> list[Json]:
    """Some leave their sampling to the engine, and some are hot."""
    rng = random.Random("portable")
    options = [*COMMON_SAMPLING, {}, {"temperature": 1.5}, {"temperature": 0}]
    return [
        chat_request(rng, **options[i % len(options)], max_tokens=longest)
        | {"inference_id": None}
        for i in range(count)
    ]


def from_transformers(count: int, longest: int) -> Answers:
    requests = _portable_requests(count, longest)
    return list(zip(requests, generate_with_transformers(requests), strict=True))


def from_llama_cpp(count: int, longest: int) -> Answers:
    requests = _portable_requests(count, longest)
    with serve_llama_cpp() as server:
        return list(zip(requests, server.chat_all(requests, 8), strict=True))


ENGINES: dict[str, Callable[..., Answers]] = {
    "cpu-runner": partial(from_vllm, "--dtype", "bfloat16", env={}),
    "gpu-runner": partial(from_vllm, env=GPU_RUNNER),
    "speculation": partial(
        from_vllm, "--speculative-config", json.dumps(NGRAM), env=GPU_RUNNER
    ),
    "transformers": from_transformers,
    "llama.cpp": from_llama_cpp,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("output", type=Path)
    parser.add_argument("--answers", type=int, default=300)
    parser.add_argument("--longest", type=int, default=128)
    args = parser.parse_args()
    answers = ENGINES[args.engine](count=args.answers, longest=args.longest)
    records = (
        {"request": request, "response": response, "executor": args.engine}
        for request, response in answers
    )
    args.output.write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    main()
