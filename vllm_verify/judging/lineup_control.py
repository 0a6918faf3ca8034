# SPDX-License-Identifier: Apache-2.0
"""Tries a lineup on answers that the reference itself writes.

They are honest, so a lineup that cannot place them clearly may convict nobody.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vllm_verify.judging.reference_noise import (
    RETRY_SECONDS,
    VALID_SECONDS,
    NoiseAwareJudge,
    judge_own_answers,
)
from vllm_verify.policies.policy import Policy
from vllm_verify.references.any_server import AnyServer
from vllm_verify.references.suspect_models import SuspectModel
from vllm_verify.result import Control, Resemblance, ValidationResponse
from vllm_verify.wire.request import Job

logger = logging.getLogger(__name__)

# The reference's answers share some of its errors. This ratio of their error against
# the suspect to that against the reference allows for as much again as they show.
SOUND_RATIO = 2**0.5
# Below it, an honest provider is about as near to the one as to the other.
FAIR_RATIO = 1.2
_LEAST_NATS = 0.01
_FAILED = (
    "Even the reference's own answers are hardly nearer to the reference than to it. "
    "The reference is too noisy, or the two models are too alike."
)


def control_of(entries: Sequence[Resemblance]) -> Control | None:
    """From one suspect's entries for honest answers. None if too few say anything."""
    errors = [entry.logprob_errors for entry in entries if entry.logprob_errors]
    if 2 * len(errors) <= len(entries):
        return None
    claimed, suspect = np.sqrt(np.square(errors).mean(0)).clip(min=_LEAST_NATS)
    if suspect < FAIR_RATIO * claimed:
        return "failed"
    return "sound" if suspect >= SOUND_RATIO * claimed else "none"


def set_control(entry: Resemblance, control: Control) -> None:
    entry.control = control
    if control == "failed":
        entry.withdraw(_FAILED)


class ControlledJudge(NoiseAwareJudge):
    def __init__(
        self,
        reference: AnyServer,
        policy: Policy,
        suspects: Sequence[SuspectModel],
    ) -> None:
        super().__init__(reference, policy, suspects)
        self._controls: dict[str, tuple[Control, float]] = {}
        self._trying = asyncio.Lock()

    async def validate_job(self, job: Job) -> ValidationResponse:
        result = await super().validate_job(job)
        # It says nothing of the servers that made a recording.
        own = {s.name: s for s in self.suspects if s.name not in job.suspects}
        for each in (result, *(result.choices or ())) if job.reference is None else ():
            for entry in each.lineup:
                if entry.name in own and not entry.problem:
                    set_control(entry, await self._control(own[entry.name]))
        return result

    async def _control(self, suspect: SuspectModel) -> Control:
        async with self._trying:
            control, due = self._controls.get(suspect.name, ("none", 0))
            if time.time() >= due:
                found = control_of(await self._try(suspect))
                # A failure stands until a later try shows otherwise.
                control = found or ("failed" if control == "failed" else "none")
                due = time.time() + (VALID_SECONDS if found else RETRY_SECONDS)
                self._controls[suspect.name] = control, due
                if found is None:
                    logger.warning(
                        "The reference wrote no answers with logprobs, so the suspect "
                        "%s has no control.",
                        suspect.name,
                    )
            return control

    async def _try(self, suspect: SuspectModel) -> list[Resemblance]:
        suspects = [replace(suspect, model=None)]
        results = await judge_own_answers(self.reference, suspects)
        return [
            (each.lineup or [Resemblance(name=suspect.name)])[0] for each in results
        ]
