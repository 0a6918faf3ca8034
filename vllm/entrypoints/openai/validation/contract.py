# SPDX-License-Identifier: Apache-2.0
"""Validates an answer with an artifact, from where Stage 1 has left it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import numpy as np

import vllm.envs as envs
from vllm.entrypoints.openai.validation.comparison import Comparison
from vllm.entrypoints.openai.validation.delivery import check_delivery
from vllm.entrypoints.openai.validation.detokenizing import token_texts
from vllm.entrypoints.openai.validation.measuring import measure_answer
from vllm.entrypoints.openai.validation.metrics import validation_metrics
from vllm.entrypoints.openai.validation.policies import allow_for_precision
from vllm.entrypoints.openai.validation.rendered import Rendered
from vllm.v1.sample.measurements import Measurements
from vllm.validation.draws import Draws, lay_out_draws
from vllm.validation.replay import Claim, require_draw
from vllm.validation.scoring.scores import other_winners, score_draws
from vllm.validation.usage import as_proof, note_bill, prompt_miscounts
from vllm_verify.choices import OffLoop
from vllm_verify.differences import (
    Difference,
    check_context,
    check_vocabulary,
    excuse_for,
    raise_gravest,
    raise_if_fraud,
)
from vllm_verify.evidence.report import report_distance
from vllm_verify.policies.policy import Policy
from vllm_verify.result import ValidationResponse
from vllm_verify.scores.arrays import ScoreArrays
from vllm_verify.verdicts import CheckFailed, Effect, Fault, Reason
from vllm_verify.wire.request import DISTANCE, Job


@dataclass
class ContractValidation:
    job: Job
    claim: Claim
    rendered: Rendered
    policy: Policy
    result: ValidationResponse
    off_loop: OffLoop
    must_decode: Callable[[], Awaitable[bool]]
    _differences: list[Difference] = field(init=False)
    _failures: list[CheckFailed] = field(init=False, default_factory=list)
    _draws: Draws = field(init=False)

    async def run(self) -> None:
        """Fills in the result, and returns only if the answer is honest."""
        is_pinned, setup = self.job.is_pinned, self.claim.artifact.setup
        own = await self.rendered.profile() if is_pinned else None
        comparison = Comparison(self.claim, self.rendered, own, self.job.model)
        differences = comparison.differences()
        self.policy, coarser = allow_for_precision(
            self.policy, setup, comparison.setup, is_pinned
        )
        self._differences = differences + coarser
        self.rendered = await comparison.as_executed()
        # Under a pin, the executor's own limit on tokens is no excuse either.
        own_limit = (comparison.setup if is_pinned else setup).get("max_tokens")
        try:
            await self._check_tokens(own_limit)
        except CheckFailed as failure:
            self._failures.append(failure)
        raise_gravest(self._failures, self._differences)

    async def _check_tokens(self, own_limit: str | None) -> None:
        tokens = await self.off_loop(self._read_tokens, own_limit)
        raise_if_fraud(self._failures, self._differences)
        if DISTANCE not in self.job.stages:
            require_draw(self.claim.rule)
            return

        require_stage_2()
        length = len(self.rendered.prompt_token_ids) + len(tokens)
        context = self.rendered.engine.model_config.max_model_len
        check_context(length, context, self.job.is_pinned)
        decode = await self.must_decode()
        with validation_metrics().stage_seconds.labels("distance").time():
            # They are over half the size of the body, so nothing here may keep them.
            measured = [await self._measure(tokens, decode)]
            await self.off_loop(
                lambda: self._judge(tokens, *self._score(measured.pop()))
            )

    def _read_tokens(self, own_limit: str | None) -> list[int]:
        """And hold what was delivered to them."""
        claim, artifact, metrics = self.claim, self.claim.artifact, validation_metrics()
        draws = self._draws = lay_out_draws(
            artifact.positions, claim.rule, artifact.contract, claim.request.base_seed
        )
        vocab_size = self.rendered.engine.model_config.get_vocab_size()
        check_vocabulary(np.maximum(draws.ids.max(1), draws.tokens), vocab_size)
        in_tail = (draws.ids != draws.tokens[:, None]).all(axis=1)
        metrics.tail_draws.inc(int(in_tail.sum()))
        metrics.positions.inc(len(tokens := draws.tokens.tolist()))
        with metrics.stage_seconds.labels("binding").time():
            self._check_delivery(tokens, own_limit == str(len(tokens)))
        return tokens

    def _check_delivery(self, tokens: list[int], claims_own_limit: bool) -> None:
        if (answer := self.claim.answer) is None:
            return
        failures = list(check_delivery(self.rendered, answer, tokens, claims_own_limit))
        for failure in failures:
            if self.job.is_pinned and failure.reason is Reason.INCOMPLETE_STREAM:
                failure.fault = Fault.EXECUTOR  # An abort, which it reports itself.
        bill = list(prompt_miscounts(answer.usage, len(self.rendered.prompt_token_ids)))
        if self.job.is_unedited:
            self._failures += map(as_proof, bill)
        else:
            self._differences += note_bill(bill, self.result)
        self._failures += failures
        self.result.text_checked = not (bill or failures)

    @property
    def _evidence_counts(self) -> bool:
        return excuse_for(Effect.TOKENS, self._differences) is None

    async def _measure(self, tokens: list[int], decode: bool) -> Measurements:
        try:
            return await measure_answer(self.rendered, tokens, self._draws.ids, decode)
        except CheckFailed as failure:
            if failure.reason is not Reason.TOKEN_NOT_ALLOWED or self._evidence_counts:
                raise
            self._failures.append(failure)
        # The executor may have had another grammar, and that must not stop Stage 2.
        free = await self.rendered.with_sampling({"structured_outputs": None})
        return await measure_answer(free, tokens, self._draws.ids, decode)

    def _score(self, measured: Measurements) -> tuple[ScoreArrays, dict[int, int]]:
        own = self._draws, measured, self.claim.rule, self.claim.artifact.contract
        scores = score_draws(*own)
        return scores, other_winners(*own, scores) if self.job.per_position else {}

    def _judge(
        self, tokens: list[int], scores: ScoreArrays, winners: dict[int, int]
    ) -> None:
        texts = token_texts(self.rendered, tokens) if self.job.per_position else None
        if self.job.records:  # Under the contract, the scores are the rest.
            self.result.recording = {"policy": self.policy.model_dump(mode="json")}
        self.result.distance, failure = report_distance(
            scores, self.policy, self._evidence_counts, texts
        )
        if winners and (shown := self.result.distance.positions):
            shown.expected = [None] * len(tokens)
            decode = self.rendered.engine.renderer.get_tokenizer().decode
            for index, token in winners.items():
                shown.expected[index] = decode([token])
        if failure:
            self._failures.append(failure)


def require_stage_2() -> None:
    if not envs.VLLM_DETERMINISTIC_SAMPLING:
        raise CheckFailed(
            Reason.DISTANCE_UNAVAILABLE,
            "Stage 2 needs a server started with VLLM_DETERMINISTIC_SAMPLING=1.",
        )
