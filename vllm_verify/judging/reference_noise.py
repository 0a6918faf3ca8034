# SPDX-License-Identifier: Apache-2.0
"""Measures what is honest for a model, on answers that the reference itself writes.

It writes them token by token and scores them in one pass, so they differ from its own
scores as an honest provider's on the same machine would.
"""

import asyncio
import logging
import time
from collections.abc import Sequence

import numpy as np

from vllm_verify.evidence.error_meter import likeliest
from vllm_verify.evidence.lines import MARGIN
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.policies.policy import Policy
from vllm_verify.references.any_server import AnyServer
from vllm_verify.references.suspect_models import SuspectModel
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import BadRequest, CheckFailed
from vllm_verify.wire.request import Job

logger = logging.getLogger(__name__)

_PROMPTS = (
    "Write the first page of a story about a ferry that never lands.",
    "Explain to a child why ice floats.",
    "Write a Python function that merges overlapping bookings.",
    "Suggest a menu for a winter picnic, and say why.",
    "A tank fills in 7 hours and drains in 9. Work out how long both together take.",
    "Écris une lettre pour te plaindre d'un réveil trop poli.",
)
_REQUEST = {"temperature": 1, "top_p": 1, "max_tokens": 64}
_REQUEST |= {"logprobs": True, "top_logprobs": 5}
VALID_SECONDS, RETRY_SECONDS = 86400, 600


class NoiseAwareJudge(Judge):
    reference: AnyServer

    def __init__(
        self,
        reference: AnyServer,
        policy: Policy,
        suspects: Sequence[SuspectModel] = (),
    ) -> None:
        super().__init__(reference, policy, suspects)
        self._is_widest = policy == PRODUCTION
        self._measuring, self._due = asyncio.Lock(), 0.0

    async def validate_job(self, job: Job) -> ValidationResponse:
        policy, result = self.policy, await super().validate_job(job)
        is_scored = any(each.distance for each in result.choices or [result])
        # It says nothing of the server that made a recording, and one that only chats
        # has measured its own.
        if job.reference is not None or result.greedy or not is_scored:
            return result
        nats = await self._own_noise()
        if self.policy is not policy:
            result = await super().validate_job(job)
        for each in result.choices or [result]:
            if each.distance and each.distance.fit:
                each.distance.fit.reference_nats = nats
        return result

    async def _own_noise(self) -> float | None:
        """None while the reference has written no answers with logprobs."""
        async with self._measuring:
            if time.time() >= self._due:
                found = await self._measure()
                self.noise_nats = found or self.noise_nats
                self._due = time.time() + (VALID_SECONDS if found else RETRY_SECONDS)
                if found and self._is_widest:
                    self._grant(MARGIN * found)
            return self.noise_nats

    def _grant(self, nats: float) -> None:
        """With no promise of less, the widest honest noise may be this model's own."""
        if nats > (noise := self.policy.noise).nats:
            wider = noise.scaled(nats / noise.nats)
            self.policy = self.policy.model_copy(update={"noise": wider})

    async def _measure(self) -> float | None:
        curves = []
        for result in await judge_own_answers(self.reference):
            fit = result.distance and result.distance.fit
            if fit and (found := fit.errors.get("logprobs")):
                curves.append(found.of_sizes)
        if 2 * len(curves) > len(_PROMPTS):
            return round(likeliest(np.sum(curves, axis=0)), 3)
        logger.warning(
            "The reference wrote no answers with logprobs, so its own noise is not "
            "known. A close copy of the model will be `unchecked`, and not `suspect`."
        )
        return None


async def judge_own_answers(
    reference: AnyServer, suspects: Sequence[SuspectModel] = ()
) -> list[ValidationResponse]:
    """One for each of a few prompts. It is empty where there was no answer."""
    judge = Judge(reference, PRODUCTION, suspects)

    async def one(prompt: str) -> ValidationResponse:
        request = {"messages": [{"role": "user", "content": prompt}], **_REQUEST}
        try:
            response = await reference.answer(request)
            body = {"request": request, "response": response, "draw": "any"}
            return await judge.validate(body)
        except (BadRequest, CheckFailed):
            return ValidationResponse()

    return await asyncio.gather(*map(one, _PROMPTS))
