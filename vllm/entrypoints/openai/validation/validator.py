# SPDX-License-Identifier: Apache-2.0
"""The one validation path of a server: replay, comparison, binding, then distance."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import vllm.envs as envs
from vllm.config import VllmConfig
from vllm.entrypoints.openai.validation.adapter import Rendered
from vllm.entrypoints.openai.validation.contract_steps import ContractValidation
from vllm.entrypoints.openai.validation.metrics import validation_metrics
from vllm.entrypoints.openai.validation.policies import choose_policy
from vllm.entrypoints.openai.validation.reference import EngineRendering
from vllm.entrypoints.openai.validation.self_check import RenderText, SelfCheck
from vllm.entrypoints.openai.validation.slots import ValidationSlots
from vllm.entrypoints.openai.validation.steps import Validation
from vllm.validation.replay import Claim, check_artifact, read_claim
from vllm.validation.wire.answer import Answer, read_answer
from vllm.validation.wire.artifact import read_artifact
from vllm_verify.choices import is_plain, join_results, read_bare_claim, split_job
from vllm_verify.differences import raise_gravest, raise_if_fraud
from vllm_verify.judging.bare import BareValidation
from vllm_verify.policies.chosen import as_choice, with_policy_read
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import CheckFailed, Draw, Reason
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.request import DISTANCE, Job, SentRequest

T = TypeVar("T")


class Validator:
    """Keeps no state between validations."""

    def __init__(self, config: VllmConfig | None = None) -> None:
        self.policy = choose_policy(config)
        self.metrics = validation_metrics()
        self.slots = ValidationSlots()
        self._self_check: SelfCheck | None = None
        self._threads = ThreadPoolExecutor(
            envs.VLLM_VALIDATION_CONCURRENCY, thread_name_prefix="validation"
        )

    def start_self_check(self, render_text: RenderText) -> None:
        if envs.VLLM_DETERMINISTIC_SAMPLING and envs.VLLM_VALIDATION_SELF_CHECK:
            self._self_check = SelfCheck(render_text, self.policy)

    async def distrusts_prefills(self) -> bool:
        """For work that goes on even where Stage 2 gives no verdict."""
        try:
            return self._self_check is not None and await self._self_check.must_decode()
        except CheckFailed:
            return True

    async def off_loop(self, function: Callable[..., T], *args: Any) -> T:
        """A call costs as much as a small step, so join consecutive steps."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, function, *args)

    async def validate(
        self,
        job: Job,
        rendered: Rendered | CheckFailed,
        bind: bool = True,
        read: Callable[[Any], Answer] = read_answer,
    ) -> ValidationResponse:
        """`rendered` is a CheckFailed if the request is beyond this server's limits.
        Without `bind`, the delivered text is not checked."""
        job = with_policy_read(job)
        if not isinstance(rendered, CheckFailed):
            request = replace(job.request, roles=frozenset((rendered.role,)))
            job = replace(job, request=request)
        if is_plain(job):
            return await self._validate_choice(job, rendered, bind, read)
        whole, jobs = await self.off_loop(split_job, job)
        results = (self._validate_choice(each, rendered, bind, read) for each in jobs)
        return join_results(whole, await asyncio.gather(*results))

    async def _validate_choice(
        self,
        job: Job,
        rendered: Rendered | CheckFailed,
        bind: bool,
        read: Callable[[Any], Answer],
    ) -> ValidationResponse:
        def replay(result: ValidationResponse) -> Claim | BareAnswer:
            if job.draw is not Draw.CONTRACT:
                return read_bare_claim(job, result)
            claim = read_claim(job, result, read=read)
            return claim if bind else replace(claim, answer=None)

        return await self._validate(job, rendered, replay)

    async def validate_artifact(
        self, request: SentRequest, fields: dict[str, Any], rendered: Rendered
    ) -> ValidationResponse:
        """For tokens that came with no delivered text."""

        def replay(result: ValidationResponse) -> Claim:
            return check_artifact(request, read_artifact(fields), result)

        return await self._validate(Job(request, response=None), rendered, replay)

    async def _validate(
        self,
        job: Job,
        rendered: Rendered | CheckFailed,
        replay: Callable[[ValidationResponse], Claim | BareAnswer],
    ) -> ValidationResponse:
        result = ValidationResponse(draw=job.draw, policy=as_choice(job.policy))
        is_pinned = job.request.profile is not None
        with result.concluding(is_pinned):
            with self.metrics.stage_seconds.labels("replay").time():
                claim = await self.off_loop(replay, result)
            if isinstance(rendered, CheckFailed):
                if isinstance(claim, Claim) and not is_pinned:
                    raise_gravest((), claim.differences)
                raise rendered
            if isinstance(claim, Claim):
                await self._inquire(job, claim, rendered, result)
            else:
                await self._judge_bare(job, claim, rendered, result)
        return result

    async def _judge_bare(
        self,
        job: Job,
        answer: BareAnswer,
        rendered: Rendered,
        result: ValidationResponse,
    ) -> None:
        own = await EngineRendering.of(
            replace(rendered, is_streamed=answer.chunk_sizes is not None),
            self.off_loop,
            is_pinned=job.request.profile is not None,
            must_decode=partial(self._must_decode, job),
        )
        policy = job.policy or self.policy
        await BareValidation(
            job, answer, own.constraints(), own, policy, result, self.off_loop
        ).run()

    async def _inquire(
        self, job: Job, claim: Claim, rendered: Rendered, result: ValidationResponse
    ) -> None:
        policy = job.policy or self.policy
        validation = await ContractValidation.open(job, claim, rendered, policy, result)
        try:
            await self._check_tokens(validation)
        except CheckFailed as failure:
            validation.fail(failure)
        raise_gravest(validation.failures, validation.differences)

    async def _must_decode(self, job: Job) -> bool:
        """Raises CheckFailed if this server cannot run Stage 2."""
        _require_flag()
        check = self._self_check
        return check is not None and await check.must_decode(job.policy)

    async def _check_tokens(self, validation: Validation) -> None:
        tokens = await self.off_loop(self._bind, validation)
        raise_if_fraud(validation.failures, validation.differences)
        if DISTANCE not in validation.job.stages:
            validation.end_without_distance()
            return

        _require_flag()
        _check_room(validation, len(tokens))
        decode = await self._must_decode(validation.job)
        with self.metrics.stage_seconds.labels("distance").time():
            # They are over half the size of the body, so nothing here may keep them.
            measured = [await _measure(validation, tokens, decode)]
            await self.off_loop(
                lambda: validation.judge(tokens, validation.score(measured.pop()))
            )

    def _bind(self, validation: Validation) -> list[int]:
        tokens = validation.read_tokens()
        self.metrics.positions.inc(len(tokens))
        with self.metrics.stage_seconds.labels("binding").time():
            validation.check_delivery(tokens)
        return tokens


def _require_flag() -> None:
    if not envs.VLLM_DETERMINISTIC_SAMPLING:
        raise CheckFailed(
            Reason.DISTANCE_UNAVAILABLE,
            "Stage 2 needs a server started with VLLM_DETERMINISTIC_SAMPLING=1.",
        )


def _check_room(validation: Validation, num_tokens: int) -> None:
    if num_tokens > validation.rendered.room:
        limit = validation.rendered.engine.model_config.max_model_len
        # A profile fixes the context, so the executor's was no longer.
        raise CheckFailed(
            Reason.FINISH_MISMATCH if validation.is_pinned else Reason.LIMIT_EXCEEDED,
            f"The prompt and answer are longer than this server's {limit} tokens.",
        )


async def _measure(validation: Validation, tokens: list[int], decode: bool) -> Any:
    try:
        return await validation.measure(validation.rendered, tokens, decode)
    except CheckFailed as failure:
        if failure.reason is not Reason.TOKEN_NOT_ALLOWED or validation.evidence_counts:
            raise
        validation.fail(failure)
    # The executor may have had another grammar, and that must not stop Stage 2.
    free = await validation.rendered.with_sampling({"structured_outputs": None})
    return await validation.measure(free, tokens, decode)
