# SPDX-License-Identifier: Apache-2.0
"""A mixture of experts that can be pruned or rounded, and the texts that it writes."""

import torch

from benchmarks.cheats.recordings import EXPERTS_MODEL
from benchmarks.scoreboard.prompts import prompts
from tests.support.cheats.models import Job, Model, _quantised, tokenizer

_NUM_ANSWERS, _LENGTH, _NUM_COLUMNS, _BATCH = 48, 64, 64, 16
_TEMPERATURE = 0.7
_INT4_GROUP = 32


class Experts(Model):
    def __init__(self) -> None:
        super().__init__(EXPERTS_MODEL, dtype=torch.bfloat16)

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


def make_jobs() -> list[Job]:
    # The template's own system prompt has the date in it, and is as long as an answer.
    system = {"role": "system", "content": "Be helpful."}
    return [
        Job({"messages": [system, {"role": "user", "content": prompt}]}, EXPERTS_MODEL)
        for prompt in prompts()[:_NUM_ANSWERS]
    ]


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
