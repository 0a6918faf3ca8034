# SPDX-License-Identifier: Apache-2.0
"""References that cannot score another's answer. They have only their own greedy answer
to the same request, which is as good up to the first token that differs."""

from dataclasses import dataclass

import numpy as np

from vllm_verify.references import Reference, Rendering
from vllm_verify.references.chat.greedy_answer import GreedyAnswer
from vllm_verify.result import BaselinePlace
from vllm_verify.scores.lists import Lists
from vllm_verify.wire.request import Job
from vllm_verify.wire.routes import Route
from vllm_verify.wire.shapes import Json


@dataclass
class GreedyRendering(Rendering):
    answer: GreedyAnswer | None
    """None if the reference has none for this request."""
    own_nats: float
    """By how much the reference differs from itself."""
    baseline: BaselinePlace | None = None

    def __post_init__(self) -> None:
        self.prompt_length = self.answer.prompt_tokens if self.answer else None

    def as_json(self) -> Json:
        answer = self.answer and self.answer.model_dump(mode="json")
        return {"answer": answer, "noise_nats": self.own_nats}

    async def score(self, tokens: list[int], listed: np.ndarray) -> Lists:
        raise NotImplementedError("It knows no token ids.")


@dataclass
class SavedGreedyAnswers(Reference):
    saved: list[Json]
    """The rendering of each choice of one answer."""

    async def render(self, job: Job, request: Json) -> GreedyRendering:
        own = self.saved[job.request.choice]
        answer = own["answer"] and GreedyAnswer.model_validate(own["answer"])
        return GreedyRendering(answer, float(own["noise_nats"]))


def is_greedy_chat(job: Job) -> bool:
    is_greedy = job.request.sampling.get("temperature") == 0
    return is_greedy and job.route is not Route.COMPLETIONS
