# SPDX-License-Identifier: Apache-2.0
"""One executor's answer, with what the validator needs to score it."""

from dataclasses import dataclass
from functools import cached_property

import torch

from tests.support.cheats.models import Job
from vllm.v1.deterministic.measuring.measure import measure
from vllm.v1.sample.deterministic_utils import choose_contract
from vllm.v1.sample.measurements import Measurements
from vllm.validation.draws import lay_out_draws
from vllm.validation.scoring.scores import score_draws
from vllm.validation.wire.positions import Position
from vllm_verify.scores.arrays import ScoreArrays


@dataclass(frozen=True)
class Trial:
    job: Job
    positions: list[Position]
    logits: torch.Tensor
    """The validator's, which the engine's own function measures outside the engine."""

    @cached_property
    def scores(self) -> ScoreArrays:
        rule = self.job.rule
        contract = choose_contract(rule)
        draws = lay_out_draws(self.positions, rule, contract, self.job.base_seed)
        packed = measure(self.logits, rule, draws.tokens, draws.ids).numpy()
        return score_draws(draws, Measurements.unpack(packed), rule, contract)
