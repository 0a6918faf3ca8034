# SPDX-License-Identifier: Apache-2.0
"""The one validation path of a server: replay, comparison, binding, then distance."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import vllm.envs as envs
from vllm.config import VllmConfig
from vllm.entrypoints.openai.validation.adapter import Rendered, RouteAdapter
from vllm.entrypoints.openai.validation.binding import failed_bindings
from vllm.entrypoints.openai.validation.comparison import Comparison
from vllm.entrypoints.openai.validation.measuring import measure_answer
from vllm.entrypoints.openai.validation.metrics import validation_metrics
from vllm.entrypoints.openai.validation.policies import (
    allow_for_precision,
    choose_policy,
)
from vllm.entrypoints.openai.validation.retelling import token_texts
from vllm.entrypoints.openai.validation.self_check import SelfCheck
from vllm.entrypoints.openai.validation.slots import ValidationSlots
from vllm.utils.async_utils import make_async
from vllm.v1.sample.measurements import Measurements
from vllm.validation.differences import (
    Difference,
    Effect,
    FailedCheck,
    excuse_for,
    raise_gravest,
    raise_if_fraud,
)
from vllm.validation.distance.policy import BasePolicy
from vllm.validation.distance.report import report_distance
from vllm.validation.distance.scores import ScoreArrays, score_draws
from vllm.validation.draws import Draws, lay_out_draws
from vllm.validation.replay import Claim, check_artifact, read_claim, require_draw
from vllm.validation.result import ValidationResponse
from vllm.validation.verdicts import Fault, Finding, Reason
from vllm.validation.wire.answer import Answer, read_answer
from vllm.validation.wire.artifact import read_artifact
from vllm.validation.wire.request import DISTANCE, Case, SentRequest

T = TypeVar("T")

# What must have been different for a check to fail on an honest answer.
_EFFECTS = {
    Reason.MALFORMED_EVIDENCE: Effect.VOCABULARY,
    Reason.FINISH_MISMATCH: Effect.ENDING,
    Reason.TOKEN_NOT_ALLOWED: Effect.TOKENS,
    Reason.DISTANCE_EXCEEDED: Effect.TOKENS,
    Reason.DISTANCE_SUSPECT: Effect.TOKENS,
}


@dataclass
class _Inquiry:
    """One validation, after Stage 1."""

    case: Case
    claim: Claim
    rendered: Rendered
    policy: BasePolicy
    differences: list[Difference]
    result: ValidationResponse
    failures: list[FailedCheck] = field(default_factory=list)

    def fail(self, finding: Finding) -> None:
        effect = _EFFECTS.get(finding.reason, Effect.NOTHING)
        self.failures.append(FailedCheck(finding, effect))

    @property
    def evidence_counts(self) -> bool:
        return excuse_for(Effect.TOKENS, self.differences) is None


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

    def start_self_check(self, route: RouteAdapter) -> None:
        if envs.VLLM_DETERMINISTIC_SAMPLING and envs.VLLM_VALIDATION_SELF_CHECK:
            self._self_check = SelfCheck(route, self.policy)

    async def off_loop(self, function: Callable[..., T], *args: Any) -> T:
        return await make_async(function, self._threads)(*args)

    async def validate(
        self,
        case: Case,
        rendered: Rendered | Finding,
        bind: bool = True,
        read: Callable[[Any], Answer] = read_answer,
    ) -> ValidationResponse:
        """`rendered` is a Finding if the request is beyond this server's limits.
        Without `bind`, the delivered text is not checked."""
        if not isinstance(rendered, Finding):
            request = replace(case.request, roles=frozenset((rendered.role,)))
            case = replace(case, request=request)

        def replay(result: ValidationResponse) -> Claim:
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
        replay: Callable[[ValidationResponse], Claim],
    ) -> ValidationResponse:
        result, is_pinned = ValidationResponse(), case.request.profile is not None
        with result.concluding(is_pinned):
            with self.metrics.stage_seconds.labels("replay").time():
                claim = await self.off_loop(replay, result)
            if isinstance(rendered, Finding):
                if not is_pinned:
                    raise_gravest((), claim.differences)
                raise rendered
            inquiry = await self._compare(case, claim, rendered, result)
            try:
                await self._check_tokens(inquiry)
            except Finding as finding:
                inquiry.fail(finding)
            raise_gravest(inquiry.failures, inquiry.differences)
        return result

    async def _compare(
        self, case: Case, claim: Claim, rendered: Rendered, result: ValidationResponse
    ) -> _Inquiry:
        is_pinned = case.request.profile is not None
        own = await rendered.profile() if is_pinned else None
        comparison = Comparison(claim, rendered, own)
        differences = comparison.differences()
        policy, coarser = allow_for_precision(
            self.policy, claim.artifact.setup, comparison.setup, is_pinned
        )
        if is_pinned and claim.answer is not None:
            # The executor's own limit on tokens is no excuse either.
            artifact = replace(claim.artifact, setup=comparison.setup)
            claim = replace(claim, answer=replace(claim.answer, artifact=artifact))
        rendered = await comparison.as_executed()
        return _Inquiry(case, claim, rendered, policy, differences + coarser, result)

    async def _check_tokens(self, inquiry: _Inquiry) -> None:
        draws = await self.off_loop(self._read_draws, inquiry)
        tokens = draws.tokens.tolist()
        if inquiry.claim.answer is not None:
            with self.metrics.stage_seconds.labels("binding").time():
                await self.off_loop(_bind, inquiry, inquiry.claim.answer, tokens)
            raise_if_fraud(inquiry.failures, inquiry.differences)
        if DISTANCE not in inquiry.case.stages:
            require_draw(inquiry.claim.rule)
            return
        _check_measurable(inquiry, len(tokens))
        decode = self._self_check is not None and await self._self_check.must_decode()
        with self.metrics.stage_seconds.labels("distance").time():
            measured = await _measure(inquiry, tokens, draws, decode)
            scores = await self.off_loop(_score, inquiry.claim, draws, measured)
            del measured  # It is over half the size of the body.
            await self.off_loop(_judge, inquiry, tokens, scores)

    def _read_draws(self, inquiry: _Inquiry) -> Draws:
        claim, artifact = inquiry.claim, inquiry.claim.artifact
        draws = lay_out_draws(
            artifact.positions, claim.rule, artifact.contract, claim.request.base_seed
        )
        # Nothing but ids of this vocabulary may reach the tokenizer or the engine.
        vocab_size = inquiry.rendered.engine.model_config.get_vocab_size()
        is_outside = (draws.ids.max(1) >= vocab_size) | (draws.tokens >= vocab_size)
        if is_outside.any():
            raise Finding(
                Reason.MALFORMED_EVIDENCE,
                f"Position {is_outside.argmax()} has an id outside the vocabulary.",
            )
        self.metrics.positions.inc(len(draws.tokens))
        in_tail = (draws.ids != draws.tokens[:, None]).all(axis=1)
        self.metrics.tail_draws.inc(int(in_tail.sum()))
        return draws


def _bind(inquiry: _Inquiry, answer: Answer, tokens: list[int]) -> None:
    failures = list(failed_bindings(inquiry.rendered, answer, tokens))
    for finding, _ in failures:
        if inquiry.case.request.profile and finding.reason is Reason.INCOMPLETE_STREAM:
            finding.fault = Fault.EXECUTOR  # An abort, which it reports itself.
    inquiry.failures += failures
    inquiry.result.text_checked = not failures


def _check_measurable(inquiry: _Inquiry, num_tokens: int) -> None:
    if not envs.VLLM_DETERMINISTIC_SAMPLING:
        raise Finding(
            Reason.DISTANCE_UNAVAILABLE,
            "Stage 2 needs a server started with VLLM_DETERMINISTIC_SAMPLING=1.",
        )
    if num_tokens > inquiry.rendered.room:
        limit = inquiry.rendered.engine.model_config.max_model_len
        # A profile fixes the context, so the executor's was no longer.
        is_pinned = inquiry.case.request.profile is not None
        raise Finding(
            Reason.FINISH_MISMATCH if is_pinned else Reason.LIMIT_EXCEEDED,
            f"The prompt and answer are longer than this server's {limit} tokens.",
        )


async def _measure(
    inquiry: _Inquiry, tokens: list[int], draws: Draws, decode: bool
) -> Measurements:
    try:
        return await measure_answer(inquiry.rendered, tokens, draws.ids, decode)
    except Finding as finding:
        if finding.reason is not Reason.TOKEN_NOT_ALLOWED or inquiry.evidence_counts:
            raise
        inquiry.fail(finding)
    # The executor may have had another grammar, and that must not stop Stage 2.
    free = await inquiry.rendered.with_sampling({"structured_outputs": None})
    return await measure_answer(free, tokens, draws.ids, decode)


def _score(claim: Claim, draws: Draws, measured: Measurements) -> ScoreArrays:
    return score_draws(draws, measured, claim.rule, claim.artifact.contract)


def _judge(inquiry: _Inquiry, tokens: list[int], scores: ScoreArrays) -> None:
    texts = token_texts(inquiry.rendered, tokens) if inquiry.case.per_position else None
    inquiry.result.distance, finding = report_distance(
        scores, inquiry.policy, inquiry.evidence_counts, texts
    )
    if finding:
        inquiry.fail(finding)
