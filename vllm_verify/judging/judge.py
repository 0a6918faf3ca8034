# SPDX-License-Identifier: Apache-2.0
"""Validates answers that have no artifact, against any reference."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from vllm_verify.choices import concluding, read_bare_claim, validate_choices
from vllm_verify.judging.bare import BareValidation
from vllm_verify.judging.constraints import Constraints
from vllm_verify.judging.greedy import GreedyValidation
from vllm_verify.policies.chosen import as_choice, with_policy_read
from vllm_verify.policies.policy import Policy
from vllm_verify.references import Reference
from vllm_verify.references.chat import GreedyRendering
from vllm_verify.references.recorded import RecordedReference
from vllm_verify.references.suspect_models import SuspectModel
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import BadRequest, CheckFailed, Draw, Reason, Verdict
from vllm_verify.wire.bare_jobs import is_replay_alone, read_replay_alone
from vllm_verify.wire.request import Job, read_job
from vllm_verify.wire.routes import Route


class Judge:
    """Keeps no state between validations. Its arithmetic runs in threads."""

    def __init__(
        self,
        reference: Reference | None,
        policy: Policy,
        suspects: Sequence[SuspectModel] = (),
    ) -> None:
        """With no reference, it judges only bodies that carry a recorded one."""
        self.reference, self.policy, self.suspects = reference, policy, suspects
        self.noise_nats: float | None = None
        """The reference's own, if it has been measured."""

    async def validate(
        self, body: Any, route: Route | None = None
    ) -> ValidationResponse:
        """The verdict on a decoded body of a validate route, or BadRequest."""
        if self.reference is None and is_replay_alone(body):
            return await self.validate_job(read_replay_alone(body))
        return await self.validate_job(read_job(body, route))

    async def validate_job(self, job: Job) -> ValidationResponse:
        if job.draw is Draw.CONTRACT:
            raise BadRequest(
                "The draw `contract` needs a validator that runs the fork. "
                "Set `draw` to `vllm` or `any`."
            )
        reference = self.reference if job.reference is None else RecordedReference()
        if reference is None:
            raise BadRequest(
                "There is no reference: name one, or record it in `reference`."
            )
        job = with_policy_read(job)
        policy = job.policy or self.policy
        constraints = Constraints.of(job.sent, job.route)

        async def validate_choice(choice: Job) -> ValidationResponse:
            with concluding(choice) as result:
                result.policy, results = as_choice(job.policy), [result]
                answer = await asyncio.to_thread(read_bare_claim, choice, result)
                rendering = await reference.render(choice, job.sent)
                is_greedy = isinstance(rendering, GreedyRendering)
                steps: Any = GreedyValidation if is_greedy else BareValidation
                rendering.noise_nats = self.noise_nats or 0
                validation = partial(
                    steps, choice, answer, constraints, suspects=self.suspects
                )
                for reading in rendering.other_readings:
                    results.append(other := result.model_copy(deep=True))
                    with other.concluding(job.is_pinned):
                        await validation(reading, policy, other).run()
                await validation(rendering, policy, result).run()
            result = min(results, key=_gravity)
            if job.is_replay_alone and not job.sampler:
                _allow_for_another_prompt(result)
            return result

        whole = await validate_choices(job, validate_choice)
        if whole.digest is None and job.reference is None:
            # An unreadable reply must not hide that the request is one to refuse.
            with suppress(CheckFailed):
                await reference.render(job, job.sent)
        return whole


def _allow_for_another_prompt(result: ValidationResponse) -> None:
    for report in filter(None, (result.distance, *result.lineup)):
        report.counts = False
    if result.verdict is Verdict.FRAUD:
        detail = f"{result.detail} But a replay does not show the executor's prompt."
        result.conclude(Reason.PROMPT_DIFFERS, detail)


def _gravity(result: ValidationResponse) -> tuple[int, float]:
    order = Verdict.HONEST, Verdict.INCONCLUSIVE, Verdict.FRAUD
    evidence = result.distance.log10_evidence if result.distance else 0
    return order.index(result.verdict), evidence
