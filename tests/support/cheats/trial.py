# SPDX-License-Identifier: Apache-2.0
"""One executor's answer, with what the validator needs to score it."""

from dataclasses import dataclass

import numpy as np
import torch

from tests.support.cheats.forgeries import as_response
from tests.support.cheats.models import Job
from vllm.v1.deterministic.measuring.measure import measure
from vllm.v1.deterministic.params import pad_ids
from vllm.v1.sample.measurements import Measurements
from vllm.validation.distance.scores import listed_ids, score_answer
from vllm.validation.replay import validate_offline
from vllm.validation.result import PositionScores
from vllm.validation.verdicts import Reason
from vllm.validation.wire.artifact import Position


@dataclass(frozen=True)
class Trial:
    """Many forgeries share one text, so the real model's logits are computed once
    and measured by the engine's own function, outside the engine."""

    executor: str
    job: Job
    positions: list[Position]
    packed: np.ndarray

    @classmethod
    def measured(
        cls, executor: str, job: Job, positions: list[Position], logits: torch.Tensor
    ) -> "Trial":
        body = {"request": job.request, "response": as_response(job, positions)}
        if (result := validate_offline(body)).reason not in (
            None,
            Reason.GREEDY_NEEDS_DISTANCE,
        ):
            raise RuntimeError(f"{executor} does not pass Stage 1: {result.detail}")
        tokens = np.array([int(position.token) for position in positions])
        listed = pad_ids([listed_ids(position) for position in positions])
        packed = measure(logits, job.rule, tokens, listed).numpy()
        return cls(executor, job, positions, packed)

    def scores(self) -> PositionScores:
        job, measured = self.job, Measurements.unpack(self.packed)
        return score_answer(
            self.positions, measured, job.rule, job.rule.contract_version, job.base_seed
        )
