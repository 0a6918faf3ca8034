# SPDX-License-Identifier: Apache-2.0
"""Judges an answer again from its result's `recording`, with no model or server."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vllm_verify.choices import join_results, read_bare_claim, split_case
from vllm_verify.judging.asks import Asks
from vllm_verify.judging.bare import BareInquiry
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.chosen import read_choice
from vllm_verify.references.taped import Tape, TapedRendering, TapedSuspect
from vllm_verify.result import ValidationResponse
from vllm_verify.wire.request import Case


async def judge_again(
    case: Case, request: dict[str, Any], recordings: Sequence[dict[str, Any]]
) -> ValidationResponse:
    """`recordings` has one for each choice. It raises NotOnTape if they are not of
    this answer."""
    first, policy = recordings[0], read_choice(recordings[0]["policy"])
    tapes = {
        n: Tape(each["calls"], is_playing=True) for n, each in enumerate(recordings)
    }
    suspects = [TapedSuspect(name, tapes=tapes) for name in first["suspects"]]
    if case.reference is not None:
        judge = Judge(None, policy, suspects)
        return await judge.validate_case(replace(case, policy=None), request)
    sent = replace(case.request, roles=frozenset(first["roles"]))
    (whole, cases), results = split_case(replace(case, request=sent)), []
    for choice, recording in zip(cases, recordings, strict=True):
        asks, tape = Asks(**json.loads(recording["asks"])), tapes[choice.request.choice]
        rendering = TapedRendering.playing(recording["rendering"], tape)
        results.append(result := ValidationResponse(draw=choice.draw))
        with result.concluding(choice.request.profile is not None):
            answer = read_bare_claim(choice, result)
            await BareInquiry(
                choice, answer, asks, rendering, policy, result, suspects=suspects
            ).run()
    return join_results(whole, results)
