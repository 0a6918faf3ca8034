# SPDX-License-Identifier: Apache-2.0
"""Answers that SmolLM2-360M and its substitutes wrote, all in simulated FP8."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.cheats.recordings import REAL_MODEL, cached
from tests.support.cheats.models import Job, Model, tokenizer
from tests.support.cheats.noise import RECORDED_NATS, error_sizes, unit_errors
from tests.support.servers import SMALL_MODEL
from tests.support.toy_models import filtered
from tests.support.traffic import COMMON_SAMPLING, Json, questions
from vllm_verify.samplers import noises

LENGTH = 128
LEVELS = 0.4, RECORDED_NATS
# What rounding to FP8 alone gives this model. The rest is added to the logits.
_FP8_NATS = 0.27
SUSPECTS = "int4", "135M"
TEMPERATURES = 0.5, 0.7, 1.0, 1.2
_NUM_PROMPTS, _NUM_FITTING_PROMPTS = 160, 40
# Writer -> answers to fit on, and answers held out.
_COUNTS = {"real": (16, 48), "int4": (24, 48), "135M": (16, 64), "other int4": (0, 16)}
_NUM_LIKELIEST, _NUM_OF_THE_TAIL, _TAIL_TEMPERATURE = 96, 32, 1.5
_BATCH, _PREFILLS = 48, 4


@dataclass(frozen=True)
class Text:
    request: Json
    prompt: list[int]
    nats: float
    ids: np.ndarray
    log_counts: np.ndarray
    """[n, columns] The likeliest tokens, and a few that each stand for many others."""
    logits: dict[str, np.ndarray]
    """Those that the `writer` drew from, the same without added noise as `quiet`, and
    those of a prefill on `real` and on suspects."""
    columns: np.ndarray
    """[n] Those of the tokens."""


def added_nats(nats: float) -> float:
    return math.sqrt(max(nats**2 - _FP8_NATS**2, 0))


def texts_of(folder: Path, writer: str, held_out: bool = True) -> list[Text]:
    """Bets are chosen on those that are not held out, which have other prompts."""
    folder.mkdir(parents=True, exist_ok=True)
    name = f"lineup, {writer}, {'held out' if held_out else 'fitting'}"
    return cached(folder, name, partial(_write, writer, held_out))


@cache
def _model(name: str) -> Model:
    return Model(
        SMALL_MODEL if name == "135M" else REAL_MODEL,
        bits=4 if "int4" in name else None,
        group=64 if name == "other int4" else 32,
        dtype=torch.bfloat16,
        fp8=True,
    )


def _write(writer: str, held_out: bool) -> Iterator[Text]:
    prompts, split = questions("lineup", _NUM_PROMPTS), _NUM_FITTING_PROMPTS
    prompts = prompts[split:] if held_out else prompts[:split]
    chosen = random.Random(writer).sample(prompts, _COUNTS[writer][held_out])
    options = COMMON_SAMPLING
    if writer == "135M":
        options = tuple({"temperature": each} for each in TEMPERATURES)
    jobs = [
        Job(
            {"messages": [{"role": "user", "content": prompt}], "max_tokens": LENGTH}
            | {"seed": 1000 * held_out + index, **options[index // 2 % len(options)]}
        )
        for index, prompt in enumerate(chosen)
    ]
    for start in range(0, len(jobs), _BATCH):
        yield from _write_batch(writer, jobs[start : start + _BATCH])


def _level(job: Job) -> float:
    return LEVELS[job.request["seed"] % 2]


def _write_batch(writer: str, jobs: list[Job]) -> Iterator[Text]:
    rng = np.random.default_rng(jobs[0].request["seed"])
    sizes = {id(job): error_sizes(LENGTH, added_nats(_level(job)), rng) for job in jobs}
    starts = {id(job): rng.integers(2**21, size=LENGTH) for job in jobs}
    errors = unit_errors((2**22,), rng).astype(np.float32)

    def noisy(job: Job, index: int, row: torch.Tensor) -> torch.Tensor:
        own = torch.from_numpy(errors[starts[id(job)][index] :][: len(row)])
        return row + float(sizes[id(job)][index]) * own

    def choose(job: Job, index: int, row: torch.Tensor) -> int:
        logits = noisy(job, index, row).numpy()
        if not job.request["temperature"]:
            return int(logits.argmax())
        ids, place = np.arange(len(row))[None], len(job.prompt) + index
        (noise,) = noises("v2", job.request["seed"], place, ids, len(row))
        return int((filtered(logits[None], job.request) + noise).argmax())

    texts, end = _model(writer).write(jobs, LENGTH, choose), tokenizer().eos_token_id
    answers = [text.tokens[: [*text.tokens, end].index(end) + 1] for text in texts]
    # A substitute is compared only with the suspect that is like it.
    names = "real", *(name for name in SUSPECTS if name in writer or writer == "real")
    for start in range(0, len(jobs), _PREFILLS):
        part = slice(start, start + _PREFILLS)
        scored = {n: _model(n).score_all(jobs[part], answers[part]) for n in names}
        scored["quiet"] = texts[part]
        for row, (job, tokens) in enumerate(
            zip(jobs[part], answers[part], strict=True)
        ):
            logits = {name: own[row].logits for name, own in scored.items()}
            rows = enumerate(logits["quiet"])
            logits["writer"] = torch.stack([noisy(job, *each) for each in rows])
            logits = {name: own[: len(tokens)] for name, own in logits.items()}
            yield _compact(job, torch.tensor(tokens)[:, None], logits)


def _compact(job: Job, tokens: torch.Tensor, logits: dict[str, torch.Tensor]) -> Text:
    logprobs = {name: rows.log_softmax(1) for name, rows in logits.items()}
    best = torch.stack(list(logprobs.values())).amax(0)
    likeliest = best.scatter(1, tokens, 1).topk(_NUM_LIKELIEST).indices
    tail = (best / _TAIL_TEMPERATURE).scatter(1, likeliest, -math.inf).softmax(1)
    generator = torch.Generator().manual_seed(job.request["seed"])
    others = tail.multinomial(_NUM_OF_THE_TAIL, generator=generator)
    counts = (1 / (_NUM_OF_THE_TAIL * tail.gather(1, others))).clamp(min=1)
    ids = torch.cat((likeliest, others), 1)
    return Text(
        *(job.request, job.prompt, _level(job), ids.numpy()),
        torch.cat((likeliest * 0, counts.log()), 1).numpy(),
        {name: rows.gather(1, ids).numpy() for name, rows in logprobs.items()},
        np.zeros(len(ids), dtype=int),
    )
