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
from vllm.entrypoints.openai.validation.contract_inquiry import ContractInquiry
from vllm.entrypoints.openai.validation.inquiry import Inquiry
from vllm.entrypoints.openai.validation.metrics import validation_metrics
from vllm.entrypoints.openai.validation.policies import choose_policy
from vllm.entrypoints.openai.validation.reference import EngineRendering
from vllm.entrypoints.openai.validation.self_check import RenderText, SelfCheck
from vllm.entrypoints.openai.validation.slots import ValidationSlots
from vllm.validation.replay import Claim, check_artifact, read_claim
from vllm.validation.wire.answer import Answer, read_answer
from vllm.validation.wire.artifact import read_artifact
from vllm_verify.choices import is_plain, join_results, read_bare_claim, split_case
from vllm_verify.differences import raise_gravest, raise_if_fraud
from vllm_verify.judging.bare import BareInquiry
from vllm_verify.policies.chosen import as_choice, with_policy_read
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import Draw, Finding, Reason
from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.request import DISTANCE, Case, SentRequest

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
        except Finding:
            return True

    async def off_loop(self, function: Callable[..., T], *args: Any) -> T:
        """A call costs as much as a small step, so join consecutive steps."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, function, *args)

    async def validate(
        self,
        case: Case,
        rendered: Rendered | Finding,
        bind: bool = True,
        read: Callable[[Any], Answer] = read_answer,
    ) -> ValidationResponse:
        """`rendered` is a Finding if the request is beyond this server's limits.
        Without `bind`, the delivered text is not checked."""
        case = with_policy_read(case)
        if not isinstance(rendered, Finding):
            request = replace(case.request, roles=frozenset((rendered.role,)))
            case = replace(case, request=request)
        if is_plain(case):
            return await self._validate_choice(case, rendered, bind, read)
        whole, cases = await self.off_loop(split_case, case)
        results = (self._validate_choice(each, rendered, bind, read) for each in cases)
        return join_results(whole, await asyncio.gather(*results))

    async def _validate_choice(
        self,
        case: Case,
        rendered: Rendered | Finding,
        bind: bool,
        read: Callable[[Any], Answer],
    ) -> ValidationResponse:
        def replay(result: ValidationResponse) -> Claim | BareAnswer:
            if case.draw is not Draw.CONTRACT:
                return read_bare_claim(case, result)
            claim = read_claim(case, result, read=read)
            return claim if bind else replace(claim, answer=None)

        return await self._validate(case, rendered, replay)

    async def validate_artifact(
        self, request: SentRequest, fields: dict[str, Any], rendered: Rendered
    ) -> ValidationResponse:
        """For tokens that came with no delivered text."""

        def replay(result: ValidationResponse) -> Claim:
            return check_artifact(request, read_artifact(fields), result)

        return await self._validate(Case(request, response=None), rendered, replay)

    async def _validate(
        self,
        case: Case,
        rendered: Rendered | Finding,
        replay: Callable[[ValidationResponse], Claim | BareAnswer],
    ) -> ValidationResponse:
        result = ValidationResponse(draw=case.draw, policy=as_choice(case.policy))
        is_pinned = case.request.profile is not None
        with result.concluding(is_pinned):
            with self.metrics.stage_seconds.labels("replay").time():
                claim = await self.off_loop(replay, result)
            if isinstance(rendered, Finding):
                if isinstance(claim, Claim) and not is_pinned:
                    raise_gravest((), claim.differences)
                raise rendered
            if isinstance(claim, Claim):
                await self._inquire(case, claim, rendered, result)
            else:
                await self._judge_bare(case, claim, rendered, result)
        return result

    async def _judge_bare(
        self,
        case: Case,
        answer: BareAnswer,
        rendered: Rendered,
        result: ValidationResponse,
    ) -> None:
        own = await EngineRendering.of(
            replace(rendered, is_streamed=answer.chunk_sizes is not None),
            self.off_loop,
            is_pinned=case.request.profile is not None,
            must_decode=partial(self._must_decode, case),
        )
        policy = case.policy or self.policy
        await BareInquiry(
            case, answer, own.asks(), own, policy, result, self.off_loop
        ).run()

    async def _inquire(
        self, case: Case, claim: Claim, rendered: Rendered, result: ValidationResponse
    ) -> None:
        policy = case.policy or self.policy
        inquiry = await ContractInquiry.open(case, claim, rendered, policy, result)
        try:
            await self._check_tokens(inquiry)
        except Finding as finding:
            inquiry.fail(finding)
        raise_gravest(inquiry.failures, inquiry.differences)

    async def _must_decode(self, case: Case) -> bool:
        """Raises a Finding if this server cannot run Stage 2."""
        _require_flag()
        check = self._self_check
        return check is not None and await check.must_decode(case.policy)

    async def _check_tokens(self, inquiry: Inquiry) -> None:
        tokens = await self.off_loop(self._bind, inquiry)
        raise_if_fraud(inquiry.failures, inquiry.differences)
        if DISTANCE not in inquiry.case.stages:
            inquiry.end_without_distance()
            return

        _require_flag()
        _check_room(inquiry, len(tokens))
        decode = await self._must_decode(inquiry.case)
        with self.metrics.stage_seconds.labels("distance").time():
            # They are over half the size of the body, so nothing here may keep them.
            measured = [await _measure(inquiry, tokens, decode)]
            await self.off_loop(
                lambda: inquiry.judge(tokens, inquiry.score(measured.pop()))
            )

    def _bind(self, inquiry: Inquiry) -> list[int]:
        tokens = inquiry.read_tokens()
        self.metrics.positions.inc(len(tokens))
        with self.metrics.stage_seconds.labels("binding").time():
            inquiry.check_delivery(tokens)
        return tokens


def _require_flag() -> None:
    if not envs.VLLM_DETERMINISTIC_SAMPLING:
        raise Finding(
            Reason.DISTANCE_UNAVAILABLE,
            "Stage 2 needs a server started with VLLM_DETERMINISTIC_SAMPLING=1.",
        )


def _check_room(inquiry: Inquiry, num_tokens: int) -> None:
    if num_tokens > inquiry.rendered.room:
        limit = inquiry.rendered.engine.model_config.max_model_len
        # A profile fixes the context, so the executor's was no longer.
        raise Finding(
            Reason.FINISH_MISMATCH if inquiry.is_pinned else Reason.LIMIT_EXCEEDED,
            f"The prompt and answer are longer than this server's {limit} tokens.",
        )


async def _measure(inquiry: Inquiry, tokens: list[int], decode: bool) -> Any:
    try:
        return await inquiry.measure(inquiry.rendered, tokens, decode)
    except Finding as finding:
        if finding.reason is not Reason.TOKEN_NOT_ALLOWED or inquiry.evidence_counts:
            raise
        inquiry.fail(finding)
    # The executor may have had another grammar, and that must not stop Stage 2.
    free = await inquiry.rendered.with_sampling({"structured_outputs": None})
    return await inquiry.measure(free, tokens, decode)
