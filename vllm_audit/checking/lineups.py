# SPDX-License-Identifier: Apache-2.0
"""Adds a lineup to the verdicts of a validator that has no suspects of its own.

A server of the fork also scores prompts as stock vLLM does, so it is the reference.
"""

from collections.abc import Sequence
from typing import Any

import aiohttp

from vllm_audit.checking.local_validator import LocalValidator
from vllm_audit.config.settings import Endpoint, ReferenceSettings
from vllm_audit.store.database import Database
from vllm_verify.choices import join_results
from vllm_verify.client import Client, Trouble
from vllm_verify.judging.lineup import lineup_failure
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.references.suspect_models import SuspectModel
from vllm_verify.result import Resemblance, ValidationResponse
from vllm_verify.verdicts import Draw, Verdict
from vllm_verify.wire.routes import Route

# They hold an answer to more than its tokens, which the validator has seen to.
_PROMISES = "inference_id", "profile", "signature", "public_key"
_ADVICE = "If it is a `vllm-audit validator`, give --suspect to that."


class ClientWithLineup(Client):
    def __init__(
        self,
        http: aiohttp.ClientSession,
        endpoint: Endpoint,
        suspects: Sequence[SuspectModel],
        db: Database | None,
    ) -> None:
        super().__init__(http, endpoint.url, endpoint.authorization)
        settings = ReferenceSettings(**endpoint.model_dump())
        self._local = LocalValidator(http, [settings], db, suspects=suspects)

    async def validate(
        self, body: dict[str, Any], route: Route | None = None
    ) -> ValidationResponse:
        result = await super().validate(body, route)
        results = result.choices or [result]
        model = body.get("model") or body["request"].get("model")
        names = [each.name for each in self._local.suspects if each.applies_to(model)]
        if not (names and result.distance) or any(each.lineup for each in results):
            return result
        try:
            compared = await self._local.validate(as_bare(body), route)
        except Trouble as trouble:
            compared = ValidationResponse(detail=str(trouble))
        problem = f"The validator did not score the answer. {compared.detail} {_ADVICE}"
        lacking = [Resemblance(name=name, problem=problem) for name in names]
        others = compared.choices or [compared] * len(results)
        for each, other in zip(results, others, strict=True):
            each.lineup = other.lineup or lacking
            if each.recording and other.lineup:
                each.recording["lineup"] = other.recording
            failure = lineup_failure(each.lineup, PRODUCTION.false_fraud_bound)
            if failure and (each.verdict is Verdict.HONEST or each.is_past_line):
                with each.concluding():
                    raise failure
        return join_results(result, results)


def as_bare(body: dict[str, Any]) -> dict[str, Any]:
    bare, request = (
        {name: value for name, value in fields.items() if name not in _PROMISES}
        for fields in (body, body["request"])
    )
    draw = Draw.VLLM if body.get("draw") == Draw.VLLM else Draw.ANY
    return bare | {"request": request, "draw": draw, "per_position": False}
