# SPDX-License-Identifier: Apache-2.0
"""Measures what is honest for a model, on answers that the reference itself writes.

It writes them token by token and scores them in one pass, so they differ from its own
scores as an honest provider's on the same machine would. That gives the model's own
noise, and a control: a lineup that cannot place them clearly may convict nobody.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Sequence, Sized
from dataclasses import replace

import numpy as np

from vllm_verify.evidence.error_meter import likeliest
from vllm_verify.evidence.lines import MARGIN
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.policies.policy import Policy
from vllm_verify.references.any_server import AnyServer
from vllm_verify.references.suspect_models import SuspectModel
from vllm_verify.result import Control, ValidationResponse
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
_VALID_SECONDS, _RETRY_SECONDS = 86400, 600
# The reference's answers share some of its errors. This ratio of their error against
# the suspect to that against the reference allows for as much again as they show.
_SOUND_RATIO = 2**0.5
# Below it, an honest provider is about as near to the one as to the other.
_FAIR_RATIO = 1.2
_LEAST_NATS = 0.01
_NOISE_UNKNOWN = (
    "its own noise is not known. A close copy of the model will be `unchecked`, and "
    "not `suspect`."
)
_FAILED = (
    "Even the reference's own answers are hardly nearer to the reference than to it. "
    "The reference is too noisy, or the two models are too alike."
)


class SelfCheckingJudge(Judge):
    reference: AnyServer

    def __init__(
        self,
        reference: AnyServer,
        policy: Policy,
        suspects: Sequence[SuspectModel] = (),
    ) -> None:
        super().__init__(reference, policy, suspects)
        self._is_widest = policy == PRODUCTION
        self._controls = defaultdict[str, Control](lambda: "none")
        # By a suspect's name, and under None for the noise.
        self._locks = defaultdict[str | None, asyncio.Lock](asyncio.Lock)
        self._due = defaultdict[str | None, float](float)

    async def validate_job(self, job: Job) -> ValidationResponse:
        policy, result = self.policy, await super().validate_job(job)
        is_scored = any(each.distance for each in result.choices or [result])
        # It says nothing of the server that made a recording, and one that only chats
        # has measured its own.
        if job.reference is not None or result.greedy or not is_scored:
            return result
        await self._keep_fresh(None)
        if self.policy is not policy:
            result = await super().validate_job(job)
        served = {s.name: s for s in self.suspects if s.name not in job.suspects}
        for each in result.choices or [result]:
            if each.distance and each.distance.fit:
                each.distance.fit.reference_nats = self.noise_nats
            for entry in each.lineup:
                if entry.name in served and not entry.problem:
                    await self._keep_fresh(served[entry.name])
                    entry.control = self._controls[entry.name]
                    if entry.control == "failed":
                        entry.withdraw(_FAILED)
        return result

    async def _keep_fresh(self, suspect: SuspectModel | None) -> None:
        """That suspect's control, or else the noise."""
        name = suspect.name if suspect else None
        async with self._locks[name]:
            if time.time() >= self._due[name]:
                is_known = await (self._try(suspect) if suspect else self._measure())
                pause = _VALID_SECONDS if is_known else _RETRY_SECONDS
                self._due[name] = time.time() + pause

    async def _measure(self) -> bool:
        curves = [
            fit.errors["logprobs"].of_sizes
            for result in await self._judge_own_answers()
            if (fit := result.distance and result.distance.fit)
            and "logprobs" in fit.errors
        ]
        if not _are_enough(curves, _NOISE_UNKNOWN):
            return False
        self.noise_nats = round(likeliest(np.sum(curves, axis=0)), 3)
        nats, noise = MARGIN * self.noise_nats, self.policy.noise
        # With no promise of less, the widest honest noise may be this model's own.
        if self._is_widest and nats > noise.nats:
            wider = noise.scaled(nats / noise.nats)
            self.policy = self.policy.model_copy(update={"noise": wider})
        return True

    async def _try(self, suspect: SuspectModel) -> bool:
        results = await self._judge_own_answers(replace(suspect, model=None))
        entries = (entry for result in results for entry in result.lineup)
        errors = [entry.logprob_errors for entry in entries if entry.logprob_errors]
        if not _are_enough(errors, f"the suspect {suspect.name} has no control."):
            # A failure stands until a later try shows otherwise.
            if self._controls[suspect.name] != "failed":
                self._controls[suspect.name] = "none"
            return False
        self._controls[suspect.name] = _control_of(errors)
        return True

    async def _judge_own_answers(
        self, *suspects: SuspectModel
    ) -> list[ValidationResponse]:
        """One for each of a few prompts. It is empty where there was no answer."""
        judge = Judge(self.reference, PRODUCTION, suspects)

        async def one(prompt: str) -> ValidationResponse:
            request = {"messages": [{"role": "user", "content": prompt}], **_REQUEST}
            try:
                response = await self.reference.answer(request)
                body = {"request": request, "response": response, "draw": "any"}
                return await judge.validate(body)
            except (BadRequest, CheckFailed):
                return ValidationResponse()

        return await asyncio.gather(*map(one, _PROMPTS))


def _are_enough(measured: Sized, otherwise: str) -> bool:
    if not (is_most := 2 * len(measured) > len(_PROMPTS)):
        logger.warning("The reference wrote no answers with logprobs, so %s", otherwise)
    return is_most


def _control_of(errors: list[tuple[float, float]]) -> Control:
    claimed, suspect = np.sqrt(np.square(errors).mean(0)).clip(min=_LEAST_NATS)
    if suspect < _FAIR_RATIO * claimed:
        return "failed"
    return "sound" if suspect >= _SOUND_RATIO * claimed else "none"
