# SPDX-License-Identifier: Apache-2.0
"""A reference and its providers, as runs of the recorded mixture of experts.

A request names a recorded answer. Its tokens are drawn anew from one run's logprobs, so
each position has a real context, but its new token does not change the next position.
"""

import copy
import math
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from benchmarks.precisions.experts import FP8_RUNS
from tests.support.toy_models import PROMPT, Json, position_of
from vllm_verify.references import Reference, Rendering
from vllm_verify.samplers import V2, noises
from vllm_verify.scores.gaps import log_sum
from vllm_verify.scores.lists import Lists
from vllm_verify.wire.request import Job

_REFERENCE_WIDTH, _PROVIDER_WIDTH = 20, 5
# Which run the reference scores with, which it writes with, and which is the provider.
_ROLES = tuple(permutations(range(len(FP8_RUNS))))


class Runs:
    """The differences between the FP8 runs are made `scale` times as large."""

    def __init__(self, recorded: dict[str, np.ndarray], scale: float) -> None:
        runs = np.stack([recorded[name] for name in FP8_RUNS])
        mean = runs.mean(0)
        self.ids = recorded["ids"]
        self.vocab_size = int(self.ids.max()) + 2
        self.honest = _normalised(mean + scale * (runs - mean))
        # It has one FP8 run's noise already.
        more = math.sqrt(max(scale**2 - 1, 0)) * (runs - mean)
        self.int4 = _normalised(recorded["int4"] + more)
        # Its runs differ from each other by as much as the honest ones do.
        self.noisier_int4 = _normalised(recorded["int4"] + scale * (runs - mean))
        answers = recorded["answer"]
        self._rows = [np.flatnonzero(answers == each) for each in np.unique(answers)]

    @classmethod
    def at(cls, recorded: dict[str, np.ndarray], nats: float) -> "Runs":
        runs, scale = cls(recorded, 1), 1.0
        for _ in range(4):  # The scale also changes which two tokens are likeliest.
            scale *= nats / runs.true_error(runs.honest)
            runs = cls(recorded, scale)
        return runs

    def true_error(self, provider: np.ndarray) -> float:
        errors = []
        for scorer, _, own in _ROLES:
            two = np.argsort(-self.honest[scorer], 1)[:, :2]
            moved = np.take_along_axis(provider[own] - self.honest[scorer], two, 1)
            errors.append(moved[:, 0] - moved[:, 1])
        return float(np.sqrt(np.mean(np.square(errors))))

    def any_answer(self, rng: np.random.Generator) -> tuple[np.ndarray, tuple]:
        """The rows of a recorded answer, and the roles of the runs in it."""
        rows = self._rows[rng.integers(len(self._rows))]
        return rows, _ROLES[rng.integers(len(_ROLES))]


def _normalised(logits: np.ndarray) -> np.ndarray:
    rows = logits.reshape(-1, logits.shape[-1])
    return (rows - log_sum(rows)[:, None]).reshape(logits.shape)


@dataclass(kw_only=True)
class _Rendering(Rendering):
    ids: np.ndarray
    logprobs: np.ndarray

    async def score(self, tokens: list[int], listed: np.ndarray) -> Lists:
        own = self.logprobs[self.ids == np.array(tokens)[:, None]]
        likeliest = _likeliest(self.ids, self.logprobs, _REFERENCE_WIDTH)
        return Lists.of_raw(*likeliest, own, self.vocab_size)


class RecordedReference(Reference):
    """It gives each new prompt a recorded answer, by chance and with replacement."""

    def __init__(self, runs: Runs, rng: np.random.Generator) -> None:
        self._runs, self._rng = runs, rng
        self._given: dict[str, tuple[np.ndarray, tuple]] = {}
        self._model, self._role = runs.honest, 0

    def of_suspect(self, model: np.ndarray) -> "RecordedReference":
        """It scores with the run that is neither the reference's nor the provider's."""
        suspect = copy.copy(self)
        suspect._model, suspect._role = model, 1
        return suspect

    async def render(self, case: Job, request: Json) -> Rendering:
        rows, roles = self._recorded(request)
        return _Rendering(
            prompt=[*PROMPT],
            prompt_length=len(PROMPT),
            vocabulary=None,
            vocab_size=self._runs.vocab_size,
            defaults={"temperature": 1},
            # No answer can draw it, so each runs to its recorded length.
            end_ids=frozenset([self._runs.vocab_size - 1]),
            ids=self._runs.ids[rows],
            logprobs=self._model[roles[self._role], rows],
        )

    async def answer(self, request: Json) -> Json:
        """Its own, from which the judge measures its noise."""
        rows, (_, writer, _) = self._recorded(request)
        return self._write(request, rows, self._runs.honest[writer])

    def answer_of(self, provider: np.ndarray, request: Json) -> Json:
        rows, (_, _, own) = self._recorded(request)
        return self._write(request, rows, provider[own])

    def _recorded(self, request: Json) -> tuple[np.ndarray, tuple]:
        if (prompt := str(request["messages"])) not in self._given:
            self._given[prompt] = self._runs.any_answer(self._rng)
        return self._given[prompt]

    def _write(self, request: Json, rows: np.ndarray, run: np.ndarray) -> Json:
        ids, logprobs, size = self._runs.ids[rows], run[rows], self._runs.vocab_size
        if "seed" in request:
            (noise,) = noises(V2, request["seed"], len(PROMPT), ids, size)
        else:
            noise = self._rng.gumbel(size=ids.shape)
        columns = (logprobs + request["temperature"] * noise).argmax(1)
        tokens = ids[range(len(rows)), columns].tolist()
        choice: Json = {"message": {"content": "x"}, "token_ids": tokens}
        choice["finish_reason"] = "length"
        if request.get("logprobs"):
            listed = _likeliest(ids, logprobs, _PROVIDER_WIDTH)
            positions = [position_of(*row) for row in zip(tokens, *listed, strict=True)]
            choice["logprobs"] = {"content": positions}
        usage = {"prompt_tokens": len(PROMPT), "completion_tokens": len(tokens)}
        return {"choices": [choice], "usage": usage}


def _likeliest(
    ids: np.ndarray, logprobs: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    columns = np.argsort(-logprobs, 1, kind="stable")[:, :width]
    return np.take_along_axis(ids, columns, 1), np.take_along_axis(logprobs, columns, 1)
