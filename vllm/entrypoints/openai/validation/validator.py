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
from vllm.entrypoints.openai.validation.contract import (
    ContractValidation,
    require_stage_2,
)
from vllm.entrypoints.openai.validation.metrics import validation_metrics
from vllm.entrypoints.openai.validation.policies import bare_policy, choose_policy
from vllm.entrypoints.openai.validation.reference import EngineRendering
from vllm.entrypoints.openai.validation.rendered import Rendered
from vllm.entrypoints.openai.validation.self_check import RenderText, SelfCheck
from vllm.validation.replay import Claim, check_artifact, read_claim
from vllm.validation.wire.artifact import read_artifact
from vllm_verify.admission import Slots
from vllm_verify.choices import concluding, read_bare_claim, validate_choices
from vllm_verify.differences import raise_gravest
from vllm_verify.evidence.lines import hold_to_lines
from vllm_verify.judging.bare import BareValidation
from vllm_verify.policies.chosen import as_choice, with_policy_read
from vllm_verify.policies.policy import Policy
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import CheckFailed, Draw
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.request import Job, SentRequest

T = TypeVar("T")


class Validator:
    """Keeps no state between validations."""

    def __init__(
        self, config: VllmConfig, render_text: RenderText | None = None
    ) -> None:
        self.policy = choose_policy(config)
        self.bare_policy = bare_policy(self.policy)
        self.metrics = validation_metrics()
        self.slots = Slots(
            envs.VLLM_VALIDATION_CONCURRENCY,
            lambda: self.metrics.dropped.labels("busy").inc(),
        )
        self._threads = ThreadPoolExecutor(
            envs.VLLM_VALIDATION_CONCURRENCY, thread_name_prefix="validation"
        )
        self._self_check: SelfCheck | None = None
        is_wanted = envs.VLLM_DETERMINISTIC_SAMPLING and envs.VLLM_VALIDATION_SELF_CHECK
        if render_text and is_wanted:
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
        self, job: Job, rendered: Rendered | CheckFailed
    ) -> ValidationResponse:
        """`rendered` is a CheckFailed if the request is beyond this server's limits."""
        job = with_policy_read(job)
        if not isinstance(rendered, CheckFailed):
            request = replace(job.request, roles=frozenset((rendered.role,)))
            job = replace(job, request=request)
        read = read_claim if job.draw is Draw.CONTRACT else read_bare_claim
        step = partial(self._validate_choice, rendered, read)
        result = await validate_choices(job, step, self.off_loop)
        if job.draw is not Draw.CONTRACT:
            for choice in result.choices or [result]:
                if self._self_check and choice.distance and choice.distance.fit:
                    choice.distance.fit.reference_nats = self._self_check.own_nats
            hold_to_lines(result)
        return result

    async def validate_artifact(
        self, request: SentRequest, fields: dict[str, Any], rendered: Rendered
    ) -> ValidationResponse:
        """For tokens that came with no delivered text."""

        def read(job: Job, result: ValidationResponse) -> Claim:
            return check_artifact(job.request, read_artifact(fields), result)

        return await self._validate_choice(rendered, read, Job(request, response=None))

    async def _validate_choice(
        self,
        rendered: Rendered | CheckFailed,
        read: Callable[[Job, ValidationResponse], Claim | BareAnswer],
        job: Job,
    ) -> ValidationResponse:
        own_policy = self.policy if job.draw is Draw.CONTRACT else self.bare_policy
        policy = job.policy or own_policy
        must_decode = partial(self._must_decode, policy)
        with concluding(job) as result:
            result.policy = as_choice(job.policy)
            with self.metrics.stage_seconds.labels("replay").time():
                claim = await self.off_loop(read, job, result)
            if isinstance(rendered, CheckFailed):
                if isinstance(claim, Claim) and not job.is_pinned:
                    raise_gravest((), claim.differences)
                raise rendered
            if isinstance(claim, Claim):
                await ContractValidation(
                    job, claim, rendered, policy, result, self.off_loop, must_decode
                ).run()
            else:
                own = await EngineRendering.of(
                    replace(rendered, is_streamed=claim.chunk_sizes is not None),
                    self.off_loop,
                    is_pinned=job.is_pinned,
                    must_decode=must_decode,
                )
                await BareValidation(
                    job,
                    claim,
                    own.constraints(),
                    own,
                    policy,
                    result,
                    (),
                    self.off_loop,
                ).run()
        return result

    async def _must_decode(self, policy: Policy) -> bool:
        """Raises CheckFailed if this server cannot run Stage 2."""
        require_stage_2()
        check = self._self_check
        return check is not None and await check.must_decode(policy)
