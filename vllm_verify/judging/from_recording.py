# SPDX-License-Identifier: Apache-2.0
"""Judges an answer again from its result's `recording`, with no model or server."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vllm_verify.choices import join_results, read_bare_claim, split_job
from vllm_verify.judging.bare import BareValidation
from vllm_verify.judging.constraints import Constraints
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.chosen import read_choice
from vllm_verify.references.call_log import CallLog, LoggedRendering, LoggedSuspect
from vllm_verify.result import ValidationResponse
from vllm_verify.wire.request import Job


async def judge_again(
    job: Job, request: dict[str, Any], recordings: Sequence[dict[str, Any]]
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
        return await judge.validate_job(replace(job, policy=None), request)
    sent = replace(job.request, roles=frozenset(first["roles"]))
    (whole, jobs), results = split_job(replace(job, request=sent)), []
    for choice, recording in zip(jobs, recordings, strict=True):
        constraints, log = (
            Constraints(**json.loads(recording["asks"])),
            logs[choice.request.choice],
        )
        rendering = LoggedRendering.playing(recording["rendering"], log)
        results.append(result := ValidationResponse(draw=choice.draw))
        with result.concluding(choice.request.profile is not None):
            answer = read_bare_claim(choice, result)
            await BareValidation(
                choice,
                answer,
                constraints,
                rendering,
                policy,
                result,
                suspects=suspects,
            ).run()
    return join_results(whole, results)
