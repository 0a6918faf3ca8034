# SPDX-License-Identifier: Apache-2.0
"""Records the logprobs of a mixture of experts along its own text, in several runs."""

import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.cheats.recordings import EXPERTS_MODEL
from benchmarks.precisions.prompts import prompts
from tests.support.cheats.models import Job, Model, _quantised, tokenizer

FP8_RUNS = "fp8_a", "fp8_b", "fp8_c"
_NUM_ANSWERS, _LENGTH, _NUM_COLUMNS, _BATCH = 48, 64, 64, 16
_TEMPERATURE = 0.7
# What another kind of GPU does to a matrix product. FP8 turns it into whole steps.
_LAST_BIT = 2**-9
_INT4_GROUP = 32


class Experts(Model):
    def __init__(self, fp8: bool) -> None:
        super().__init__(EXPERTS_MODEL, dtype=torch.bfloat16, fp8=fp8)
        for path, module in self._model.model.named_modules() if fp8 else ():
            if path.endswith(("_proj", "block_sparse_moe")):
                module.register_forward_hook(_in_the_last_bit, prepend=True)

    def round_to_int4(self) -> None:
        """The experts' weights too, which are in no `Linear`. Routers are spared."""
        for name, weight in self._model.model.named_parameters():
            if "_proj" in name:
                weight.copy_(_quantised(weight.float(), 4, _INT4_GROUP))

    def routers(self) -> list[torch.nn.Module]:
        modules = self._model.named_modules()
        return [module for path, module in modules if path.endswith("router")]

    def logprobs(self, jobs: list[Job], texts: list[list[int]]) -> torch.Tensor:
        parts = (slice(at, at + _BATCH) for at in range(0, len(jobs), _BATCH))
        return torch.cat(
            [
                text.logits.log_softmax(1)
                for part in parts
                for text in self.score_all(jobs[part], texts[part])
            ]
        )


def _in_the_last_bit(_: object, __: object, output: torch.Tensor) -> torch.Tensor:
    return (output * (1 + _LAST_BIT * torch.randn(output.shape))).to(output.dtype)


def recording(folder: Path) -> dict[str, np.ndarray]:
    """Arrays with a row for each position, and the answers one after another.

    `answer` [n] numbers them, `token` [n] is the text, and `ids` [n, columns] are
    the likeliest tokens. Their logprobs are in `unquantised`, in each of `FP8_RUNS`,
    and in `int4`, which is in FP8 too.
    """
    path = folder / "experts.npz"
    if not path.exists():
        print(f"Making {path} ...", file=sys.stderr, flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(path, allow_pickle=False, **_record())
    return dict(np.load(path))


def make_jobs() -> list[Job]:
    # The template's own system prompt has the date in it, and is as long as an answer.
    system = {"role": "system", "content": "Be helpful."}
    return [
        Job({"messages": [system, {"role": "user", "content": prompt}]}, EXPERTS_MODEL)
        for prompt in prompts()[:_NUM_ANSWERS]
    ]


def _record() -> dict[str, np.ndarray]:
    torch.manual_seed(0)
    jobs, model = make_jobs(), Experts(fp8=False)
    texts = write(model, jobs)
    plain = model.logprobs(jobs, texts).topk(_NUM_COLUMNS)
    arrays = {
        "answer": torch.tensor([n for n, text in enumerate(texts) for _ in text]),
        "token": torch.tensor([token for text in texts for token in text]),
        "ids": plain.indices,
        "unquantised": plain.values,
    }
    model = Experts(fp8=True)
    for run in FP8_RUNS:
        arrays[run] = model.logprobs(jobs, texts).gather(1, plain.indices)
    model.round_to_int4()
    arrays["int4"] = model.logprobs(jobs, texts).gather(1, plain.indices)
    return {name: array.numpy() for name, array in arrays.items()}


def write(model: Model, jobs: list[Job]) -> list[list[int]]:
    def draw(_: Job, __: int, logits: torch.Tensor) -> int:
        likeliest = logits.topk(_NUM_COLUMNS)
        column = (likeliest.values / _TEMPERATURE).softmax(0).multinomial(1)
        return int(likeliest.indices[column])

    end = tokenizer(jobs[0].model).eos_token_id
    return [
        text.tokens[: [*text.tokens, end].index(end) + 1]
        for text in model.write(jobs, _LENGTH, draw)
    ]
