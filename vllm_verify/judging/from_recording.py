# SPDX-License-Identifier: Apache-2.0
"""Judges an answer again from its result's `recording`, with no model or server."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vllm_verify.choices import concluding, read_bare_claim, validate_choices
from vllm_verify.judging.bare import BareValidation
from vllm_verify.judging.constraints import Constraints
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.chosen import read_choice
from vllm_verify.references.call_log import (
    CallLog,
    LoggedRendering,
    LoggedSuspect,
    NotInCallLog,
)
from vllm_verify.references.chat import SavedGreedyAnswers
from vllm_verify.result import ValidationResponse
from vllm_verify.wire.request import Job


async def judge_again(
    job: Job, recordings: Sequence[dict[str, Any]]
) -> ValidationResponse:
    """`recordings` has one for each choice. It raises NotInCallLog if they are not of
    this answer."""
    first, policy = recordings[0], read_choice(recordings[0]["policy"])
    logs = {
        n: CallLog(each["calls"], is_playing=True) for n, each in enumerate(recordings)
    }
    suspects = [LoggedSuspect(name, logs=logs) for name in first["suspects"]]
    if job.reference is not None:
        judge = Judge(None, policy, suspects)
        return await judge.validate_job(replace(job, policy=None))
    if len(recordings) != job.request.n:
        raise NotInCallLog("There is not one recording for each choice.")
    if "greedy" in first:
        saved = SavedGreedyAnswers([each["greedy"] for each in recordings])
        return await Judge(saved, policy, suspects).validate_job(
            replace(job, policy=None)
        )

    async def validate_choice(choice: Job) -> ValidationResponse:
        recording, log = recordings[choice.request.choice], logs[choice.request.choice]
        constraints = Constraints(**json.loads(recording["asks"]))
        rendering = LoggedRendering.playing(recording["rendering"], log)
        with concluding(choice) as result:
            answer = read_bare_claim(choice, result)
            await BareValidation(
                choice, answer, constraints, rendering, policy, result, suspects
            ).run()
        return result

    sent = replace(job.request, roles=frozenset(first["roles"]))
    return await validate_choices(replace(job, request=sent), validate_choice)
