# SPDX-License-Identifier: Apache-2.0
"""Validates answers that have no artifact, against any reference."""

import asyncio
from typing import Any

from vllm_verify.choices import join_results, read_bare_claim, split_case
from vllm_verify.judging.asks import Asks
from vllm_verify.judging.bare import BareInquiry
from vllm_verify.policies.policy import BasePolicy
from vllm_verify.references import Reference
from vllm_verify.references.recorded import RecordedReference
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import BadRequest, Draw
from vllm_verify.wire.request import Case, read_case
from vllm_verify.wire.routes import Route


class Judge:
    """Keeps no state between validations. Its arithmetic runs in threads."""

    def __init__(self, reference: Reference | None, policy: BasePolicy) -> None:
        """With no reference, it judges only bodies that carry a recorded one."""
        self.reference, self.policy = reference, policy

    async def validate(
        self, body: Any, route: Route | None = None
    ) -> ValidationResponse:
        """The verdict on a decoded body of a validate route, or BadRequest."""
        return await self.validate_case(read_case(body, route), body["request"])

    async def validate_case(
        self, case: Case, request: dict[str, Any]
    ) -> ValidationResponse:
        if case.draw is Draw.CONTRACT:
            raise BadRequest(
                "The draw `contract` needs a validator that runs the fork. "
                "Set `draw` to `vllm` or `any`."
            )
        reference = self.reference if case.reference is None else RecordedReference()
        if reference is None:
            raise BadRequest(
                "There is no reference: name one, or record it in `reference`."
            )
        asks = Asks.of(request)
        whole, cases = await asyncio.to_thread(split_case, case)

        async def validate_choice(choice: Case) -> ValidationResponse:
            result = ValidationResponse(draw=choice.draw)
            with result.concluding(is_pinned=choice.request.profile is not None):
                answer = await asyncio.to_thread(read_bare_claim, choice, result)
                rendering = await reference.render(choice, request)
                await BareInquiry(
                    choice, answer, asks, rendering, self.policy, result
                ).run()
            return result

        return join_results(whole, await asyncio.gather(*map(validate_choice, cases)))
