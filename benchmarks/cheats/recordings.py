# SPDX-License-Identifier: Apache-2.0
"""Runs the models once, and keeps their logits, so that a policy can be tried fast.

Each text is drawn by one model and then prefilled by others. Only the columns of
the likeliest tokens are kept, and an executor draws again among those. So a
position has a real context, but its new token does not change the next position.
"""

import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

import torch

from tests.support.cheats.executors import ADVERT, make_jobs
from tests.support.cheats.models import Job, Model, tokenizer
from tests.support.cheats.recording import Recording
from tests.support.servers import SMALL_MODEL

T = TypeVar("T")

REAL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
EXPERTS_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
NUM_COLUMNS = 1024
TEXTS_PER_PART = 36
_HELD_OUT_PARTS = {"smaller model": (1, 2), "int4": (1, 2)}
_REPEATED = " The answer is in the details."

_MODELS = {
    "float32": partial(Model, REAL_MODEL),
    "bfloat16": partial(Model, REAL_MODEL, dtype=torch.bfloat16),
    "int8": partial(Model, REAL_MODEL, 8),
    "int4": partial(Model, REAL_MODEL, 4, torch.bfloat16),
    "smaller model": partial(Model, SMALL_MODEL, dtype=torch.bfloat16),
    "experts, bfloat16": partial(Model, EXPERTS_MODEL, dtype=torch.bfloat16),
    "experts, FP8": partial(Model, EXPERTS_MODEL, dtype=torch.bfloat16, fp8=True),
}


@lru_cache(maxsize=3)
def model(name: str) -> Model:
    return _MODELS[name]()


def cached(folder: Path, name: str, make: Callable[[], Iterable[T]]) -> list[T]:
    path = folder / f"{name}.pickle"
    if not path.exists():
        print(f"Making {name} ...", file=sys.stderr, flush=True)
        path.write_bytes(pickle.dumps(list(make())))
    return pickle.loads(path.read_bytes())


def record(
    jobs: list[Job], writer: str, real: str, others: tuple[str, ...] = ()
) -> Iterator[Recording]:
    """`writer` decodes, and the validator's model `real` and the others prefill."""
    texts = model(writer).generate(jobs, jobs[0].request["max_tokens"])
    for job, text in zip(jobs, texts, strict=True):
        logits = {name: model(name).score(job, text.tokens).logits for name in others}
        logits["real"] = model(real).score(job, text.tokens).logits
        yield _compact(job, text.tokens, {**logits, "writer": text.logits})


def record_other_prompt(jobs: list[Job]) -> Iterator[Recording]:
    others = [
        job.but(messages=other.request["messages"])
        for job, other in zip(jobs, jobs[1:] + jobs[:1], strict=True)
    ]
    real = model("bfloat16")
    texts = real.generate(others, jobs[0].request["max_tokens"])
    for job, text in zip(jobs, texts, strict=True):
        logits = {"real": real.score(job, text.tokens).logits, "writer": text.logits}
        yield _compact(job, text.tokens, logits)


def record_loop(jobs: list[Job]) -> Iterator[Recording]:
    for job in jobs:
        length = job.request["max_tokens"]
        tokens = (tokenizer().encode(_REPEATED) * length)[:length]
        logits = model("bfloat16").score(job, tokens).logits
        yield _compact(job, tokens, {"real": logits})


def _compact(job: Job, tokens: list[int], logits: dict[str, torch.Tensor]) -> Recording:
    logits = {name: rows - rows.amax(1, keepdim=True) for name, rows in logits.items()}
    best = torch.stack(list(logits.values())).amax(0)
    best[range(len(tokens)), tokens] = 1
    words = tokenizer(job.model)
    best[:, [words.eos_token_id, *words.encode(ADVERT)]] = 1
    ids = best.topk(NUM_COLUMNS, sorted=False).indices.sort().values
    kept = {name: rows.gather(1, ids).half() for name, rows in logits.items()}
    return Recording(job, tokens, kept, ids.int())


class Recordings:
    """Part 0 of each kind is for setting policies. Figures come from the others."""

    def __init__(self, folder: Path, held_out: bool = True) -> None:
        self._folder, self._held_out = folder, held_out
        self._derived = folder / ("held out" if held_out else "fitting")
        self._derived.mkdir(parents=True, exist_ok=True)

    def get(self, kind: str, *parts: int) -> list[Recording]:
        usual = _HELD_OUT_PARTS.get(kind, (1,)) if self._held_out else (0,)
        return [
            recording
            for name in (f"{kind}, part {part}" for part in parts or usual)
            for recording in cached(self._folder, name, partial(_make, kind, name))
        ]

    def derived(self, name: str, make: Callable[[], Iterable[T]]) -> list[T]:
        """Keep something that was worked out from these recordings."""
        return cached(self._derived, name, make)


def _make(kind: str, seed: str) -> Iterator[Recording]:
    jobs = partial(make_jobs, seed, TEXTS_PER_PART)
    match kind:
        case "honest":
            return record(jobs(length=256), "bfloat16", "float32")
        case "close copies":
            others = "int8", "smaller model"
            return record(jobs(length=128), "bfloat16", "float32", others)
        case "smaller model":
            return record(jobs(length=256), kind, "bfloat16")
        case "int4":
            return record(jobs(length=128), kind, "bfloat16")
        case "another prompt":
            return record_other_prompt(jobs(length=128)[:18])
        case "loop":
            return record_loop(jobs(length=128)[:18])
        case "experts":
            long = [Job(job.request, EXPERTS_MODEL) for job in jobs(length=512)[:12]]
            return record(long, "experts, FP8", "experts, FP8", ("experts, bfloat16",))
    raise ValueError(kind)
