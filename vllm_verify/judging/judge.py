# SPDX-License-Identifier: Apache-2.0
"""Validates answers that have no artifact, against any reference."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

from vllm_verify.choices import join_results, read_bare_claim, split_case
from vllm_verify.judging.asks import Asks
from vllm_verify.judging.bare import BareInquiry
from vllm_verify.policies.chosen import as_choice, with_policy_read
from vllm_verify.policies.policy import BasePolicy
from vllm_verify.references import Reference
from vllm_verify.references.recorded import RecordedReference
from vllm_verify.references.suspects import Suspect
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import BadRequest, Draw, Verdict
from vllm_verify.wire.request import Case, read_case
from vllm_verify.wire.routes import Route


class Judge:
    """Keeps no state between validations. Its arithmetic runs in threads."""

    def __init__(
        self,
        reference: Reference | None,
        policy: BasePolicy,
        suspects: Sequence[Suspect] = (),
    ) -> None:
        """With no reference, it judges only bodies that carry a recorded one."""
        self.reference, self.policy, self.suspects = reference, policy, suspects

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
        case = with_policy_read(case)
        policy = case.policy or self.policy
        asks = Asks.of(request, case.route)
        whole, cases = await asyncio.to_thread(split_case, case)

        async def validate_choice(choice: Case) -> ValidationResponse:
            results = [result := ValidationResponse(draw=choice.draw)]
            result.policy = as_choice(case.policy)
            is_pinned = choice.request.profile is not None
            with result.concluding(is_pinned):
                answer = await asyncio.to_thread(read_bare_claim, choice, result)
                rendering = await reference.render(choice, request)
                inquiry = partial(
                    BareInquiry, choice, answer, asks, suspects=self.suspects
                )
                for reading in rendering.other_readings:
                    results.append(other := result.model_copy(deep=True))
                    with other.concluding(is_pinned):
                        await inquiry(reading, policy, other).run()
                await inquiry(rendering, policy, result).run()
            return min(results, key=_gravity)

        return join_results(whole, await asyncio.gather(*map(validate_choice, cases)))


def _gravity(result: ValidationResponse) -> tuple[int, float]:
    order = Verdict.HONEST, Verdict.INCONCLUSIVE, Verdict.FRAUD
    evidence = result.distance.log10_evidence if result.distance else 0
    return order.index(result.verdict), evidence
