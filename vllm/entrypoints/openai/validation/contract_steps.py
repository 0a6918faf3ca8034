# SPDX-License-Identifier: Apache-2.0
"""The steps of a validation, for an answer that has an artifact."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from vllm.entrypoints.openai.validation.adapter import Rendered
from vllm.entrypoints.openai.validation.comparison import Comparison
from vllm.entrypoints.openai.validation.measuring import measure_answer
from vllm.entrypoints.openai.validation.metrics import validation_metrics
from vllm.entrypoints.openai.validation.policies import allow_for_precision
from vllm.entrypoints.openai.validation.steps import Validation
from vllm.v1.sample.measurements import Measurements
from vllm.validation.draws import Draws, lay_out_draws
from vllm.validation.replay import Claim, require_draw
from vllm.validation.scoring.scores import score_draws
from vllm_verify.evidence.report import report_distance
from vllm_verify.policies.policy import Policy
from vllm_verify.result import DistanceReport, ValidationResponse
from vllm_verify.scores.arrays import ScoreArrays
from vllm_verify.verdicts import CheckFailed
from vllm_verify.wire.request import Job


@dataclass
class ContractValidation(Validation[Measurements, ScoreArrays]):
    claim: Claim
    policy: Policy
    _draws: Draws = field(init=False)

    @classmethod
    async def open(
        cls,
        job: Job,
        claim: Claim,
        rendered: Rendered,
        policy: Policy,
        result: ValidationResponse,
    ) -> Self:
        is_pinned = job.request.profile is not None
        own = await rendered.profile() if is_pinned else None
        comparison = Comparison(claim, rendered, own, job.model)
        differences = comparison.differences()
        policy, coarser = allow_for_precision(
            policy, claim.artifact.setup, comparison.setup, is_pinned
        )
        if is_pinned and claim.answer is not None:
            # The executor's own limit on tokens is no excuse either.
            artifact = replace(claim.artifact, setup=comparison.setup)
            claim = replace(claim, answer=replace(claim.answer, artifact=artifact))
        rendered = await comparison.as_executed()
        return cls(job, rendered, differences + coarser, result, claim, policy)

    def read_tokens(self) -> list[int]:
        claim, artifact = self.claim, self.claim.artifact
        draws = self._draws = lay_out_draws(
            artifact.positions, claim.rule, artifact.contract, claim.request.base_seed
        )
        self.check_vocabulary(np.maximum(draws.ids.max(1), draws.tokens))
        in_tail = (draws.ids != draws.tokens[:, None]).all(axis=1)
        validation_metrics().tail_draws.inc(int(in_tail.sum()))
        return draws.tokens.tolist()

    def check_delivery(self, tokens: list[int]) -> None:
        if self.claim.answer is not None:
            self.bind(self.claim.answer, tokens)

    def end_without_distance(self) -> None:
        require_draw(self.claim.rule)

    async def measure(
        self, rendered: Rendered, tokens: list[int], decode: bool
    ) -> Measurements:
        return await measure_answer(rendered, tokens, self._draws.ids, decode)

    def score(self, measured: Measurements) -> ScoreArrays:
        claim = self.claim
        return score_draws(self._draws, measured, claim.rule, claim.artifact.contract)

    def report(
        self, scores: ScoreArrays, texts: list[str] | None
    ) -> tuple[DistanceReport, CheckFailed | None]:
        if self.job.records:  # Under the contract, the scores are the rest.
            self.result.recording = {"policy": self.policy.model_dump(mode="json")}
        return report_distance(scores, self.policy, self.evidence_counts, texts)
