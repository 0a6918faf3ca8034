# SPDX-License-Identifier: Apache-2.0
"""The one validation path of a server: replay, binding, then distance."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypeVar

import numpy as np

import vllm.envs as envs
from vllm.config import VllmConfig
from vllm.entrypoints.openai.validation.adapter import Rendered, RouteAdapter
from vllm.entrypoints.openai.validation.binding import check_binding, token_texts
from vllm.entrypoints.openai.validation.measuring import measure_answer
from vllm.entrypoints.openai.validation.metrics import validation_metrics
from vllm.entrypoints.openai.validation.slots import ValidationSlots
from vllm.entrypoints.openai.validation_sampling import Verdict
from vllm.utils.async_utils import make_async
from vllm.v1.deterministic.executing.header import SETUP_FIELDS
from vllm.v1.deterministic.params import pad_ids
from vllm.v1.sample.deterministic_utils import DrawRule
from vllm.v1.sample.measurements import Measurements
from vllm.validation.distance.evidence import Judgement, judge
from vllm.validation.distance.policy import DEFAULT_POLICY, Policy
from vllm.validation.distance.scores import listed_ids, score_answer
from vllm.validation.replay import (
    check_answer,
    check_artifact,
    first_difference,
    require_draw,
)
from vllm.validation.result import (
    DistanceReport,
    ValidationResponse,
)
from vllm.validation.verdicts import Finding, Reason
from vllm.validation.wire.answer import Answer
from vllm.validation.wire.artifact import Artifact, read_artifact
from vllm.validation.wire.request import DISTANCE, SAMPLING_FIELDS, Case, SentRequest

T = TypeVar("T")

_EXPLAINED_BY_SETUP = (
    Reason.TEXT_MISMATCH,
    Reason.FINISH_MISMATCH,
    Reason.TOKEN_NOT_ALLOWED,
    Reason.DISTANCE_EXCEEDED,
    Reason.DISTANCE_SUSPECT,
)


@dataclass(frozen=True)
class _Claim:
    """What has passed the checks that need no model."""

    artifact: Artifact
    rule: DrawRule
    answer: Answer | None = None


class Validator:
    """Keeps no state between validations."""

    def __init__(self, config: VllmConfig) -> None:
        self.config = config
        path = envs.VLLM_VALIDATION_POLICY
        self.policy = Policy.load(path) if path else DEFAULT_POLICY
        self.metrics = validation_metrics()
        self.slots = ValidationSlots()
        self._threads = ThreadPoolExecutor(
            envs.VLLM_VALIDATION_CONCURRENCY, thread_name_prefix="validation"
        )

    async def off_loop(self, function: Callable[..., T], *args: Any) -> T:
        return await make_async(function, self._threads)(*args)

    async def validate(
        self, route: RouteAdapter, case: Case, rendered: Rendered | Finding
    ) -> ValidationResponse:
        """`rendered` is a Finding if the request is beyond this server's limits."""

        def replay(result: ValidationResponse) -> _Claim:
            replayed = check_answer(case, result, read=route.read_answer)
            return _Claim(replayed.answer.artifact, replayed.rule, replayed.answer)

        return await self._validate(case, rendered, replay)

    async def validate_artifact(
        self, request: SentRequest, fields: dict[str, Any], rendered: Rendered
    ) -> ValidationResponse:
        """For tokens that came with no delivered text."""

        def replay(result: ValidationResponse) -> _Claim:
            artifact = read_artifact(fields)
            return _Claim(artifact, check_artifact(request, artifact, result))

        return await self._validate(Case(request, response=None), rendered, replay)

    async def _validate(
        self,
        case: Case,
        rendered: Rendered | Finding,
        replay: Callable[[ValidationResponse], _Claim],
    ) -> ValidationResponse:
        result = ValidationResponse()
        with result.concluding():
            with self.metrics.stage_seconds.labels("replay").time():
                claim = await self.off_loop(replay, result)
            if isinstance(rendered, Finding):
                raise rendered
            header = rendered.header()
            _check_same_request(claim.artifact, header)
            with _allowing_for_setup(claim.artifact.setup, header["setup"], result):
                await self._check_tokens(case, rendered, claim, result)
        return result

    async def _check_tokens(
        self, case: Case, rendered: Rendered, claim: _Claim, result: ValidationResponse
    ) -> None:
        vocab_size = rendered.engine.model_config.get_vocab_size()
        artifact = claim.artifact
        tokens, listed = await self.off_loop(_read_ids, artifact, vocab_size)
        self.metrics.positions.inc(len(tokens))
        in_tail = (listed != np.array(tokens)[:, None]).all(axis=1)
        self.metrics.tail_draws.inc(int(in_tail.sum()))

        doubt = None
        if claim.answer is not None:
            try:
                with self.metrics.stage_seconds.labels("binding").time():
                    await self.off_loop(check_binding, rendered, claim.answer, tokens)
                result.text_checked = True
            except Finding as finding:
                if finding.reason.verdict is Verdict.FRAUD:
                    raise
                doubt = finding  # It must not shield the tokens from Stage 2.

        if DISTANCE in case.stages:
            _check_measurable(rendered, len(tokens))
            with self.metrics.stage_seconds.labels("distance").time():
                measured = await measure_answer(rendered, tokens, listed)
                result.distance, judgement = await self.off_loop(
                    self._judge, case, rendered, claim, measured
                )
            _raise_unless_honest(judgement)
        elif doubt is None:
            require_draw(claim.rule)
        if doubt is not None:
            raise doubt

    def _judge(
        self, case: Case, rendered: Rendered, claim: _Claim, measured: Measurements
    ) -> tuple[DistanceReport, Judgement]:
        artifact = claim.artifact
        scores = score_answer(
            artifact.positions,
            measured,
            claim.rule,
            artifact.contract_version,
            case.request.base_seed,
        )
        if case.per_position:
            scores.text = token_texts(
                rendered, [int(p.token) for p in artifact.positions]
            )
        judgement = judge(scores, self.policy)
        report = DistanceReport(
            verdict=judgement.verdict,
            mae=fmean(scores.mae),
            total_variation=fmean(scores.total_variation),
            draw_gap=fmean(scores.draw_gap),
            support_error=fmean(scores.support_error),
            log10_evidence=judgement.log10_evidence,
            policy=self.policy.name,
            positions=scores if case.per_position else None,
        )
        return report, judgement


def _check_same_request(artifact: Artifact, header: dict[str, Any]) -> None:
    """Stop where the two servers read the request differently."""
    own = {
        name: float(header["sampling"].get(name) or off)
        for name, (off, _, _) in SAMPLING_FIELDS.items()
    }
    if name := first_difference(own, artifact):
        raise Finding(
            Reason.DEFAULTS_DIFFER,
            f"The request leaves `{name}` to the server, and the executor's default "
            "is not this server's.",
        )
    if artifact.prompt_sha256 != header["prompt_sha256"]:
        raise Finding(
            Reason.PROMPT_DIFFERS,
            "The executor's prompt tokens are not this server's: it answered another "
            "prompt, or has another tokenizer or chat template.",
        )


@contextmanager
def _allowing_for_setup(
    claimed: dict[str, str], own: dict[str, str], result: ValidationResponse
) -> Iterator[None]:
    """Hold nothing against an executor that its other settings could explain."""
    # The finish check allows for `max_tokens` by itself.
    names = sorted(SETUP_FIELDS - {"max_tokens"}) if claimed else ()
    name = next((name for name in names if claimed.get(name) != own.get(name)), None)
    excuse = f"But the two servers differ in `{name}`."
    try:
        yield
    except Finding as finding:
        if name and finding.reason in _EXPLAINED_BY_SETUP:
            raise Finding(Reason.SETUP_DIFFERS, f"{finding.detail} {excuse}") from None
        raise
    # Too little for a verdict can still add up in a pool.
    if name and result.distance and result.distance.log10_evidence > 0:
        raise Finding(Reason.SETUP_DIFFERS, f"Stage 2 found some evidence. {excuse}")


def _read_ids(artifact: Artifact, vocab_size: int) -> tuple[list[int], np.ndarray]:
    """Nothing but ids of this vocabulary may reach the tokenizer or the engine."""
    tokens, listed = [], []
    for index, position in enumerate(artifact.positions):
        ids = listed_ids(position)
        if max([int(position.token), *ids]) >= vocab_size:
            raise Finding(
                Reason.MALFORMED_EVIDENCE,
                f"Position {index} has an id outside the vocabulary.",
            )
        tokens.append(int(position.token))
        listed.append(ids)
    return tokens, pad_ids(listed)


def _check_measurable(rendered: Rendered, num_tokens: int) -> None:
    if not envs.VLLM_DETERMINISTIC_SAMPLING:
        raise Finding(
            Reason.DISTANCE_UNAVAILABLE,
            "Stage 2 needs a server started with VLLM_DETERMINISTIC_SAMPLING=1.",
        )
    limit = rendered.engine.model_config.max_model_len
    if len(rendered.prompt_token_ids) + num_tokens > limit:
        raise Finding(
            Reason.LIMIT_EXCEEDED,
            f"The prompt and answer are longer than this server's {limit} tokens.",
        )


def _raise_unless_honest(judgement: Judgement) -> None:
    score = f"`{judgement.leading_score}`"
    if judgement.verdict is Verdict.FRAUD:
        raise Finding(
            Reason.DISTANCE_EXCEEDED,
            f"The evidence that this is not the model's answer is "
            f"10^{judgement.log10_evidence:.1f}, most of it from {score}.",
        )
    if judgement.verdict is Verdict.INCONCLUSIVE:
        raise Finding(
            Reason.DISTANCE_SUSPECT,
            f"The score {score} is above honest noise, but too little to prove fraud.",
        )
