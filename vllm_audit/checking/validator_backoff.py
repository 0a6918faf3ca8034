# SPDX-License-Identifier: Apache-2.0
"""One validator: whose fault its failures are, and how long to leave it alone."""

import time
from typing import Any, Protocol

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.standing.validator_health import OUTAGES
from vllm_audit.store.doubted_validators import ValidatorId
from vllm_audit.store.health import FailedTry
from vllm_verify.client import Cause, Trouble
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import Draw, Reason
from vllm_verify.wire.routes import Route

# The same validator may well judge the same answer later.
_MAY_PASS = (
    *(Reason.SELF_CHECK_FAILED, Reason.VALIDATOR_ERROR),
    *(Reason.DISTANCE_UNAVAILABLE, Reason.REFERENCE_FAILED),
)
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.5, 15
_LONGEST_RETRY_AFTER_SECONDS = 3600
_PROFILE_SECONDS = 5


class ValidatorClient(Protocol):
    address: str
    """It is stored and shown, so it holds no secret."""

    async def validate(self, body: dict[str, Any], route: Route) -> ValidationResponse:
        """Or it raises Trouble."""

    async def profile(self) -> str | None: ...


class ValidatorBackoff:
    def __init__(self, validator: ValidatorClient) -> None:
        self.validator = validator
        self._setback: FailedTry | None = None
        self._rests_until, self._next_rest = 0.0, _FIRST_REST_SECONDS
        self._profile, self._profile_due_at = "", 0.0

    @property
    def rests_after(self) -> FailedTry | None:
        """Why it is not to be asked now."""
        return self._setback if time.monotonic() < self._rests_until else None

    async def judge(self) -> ValidatorId:
        if time.monotonic() >= self._profile_due_at:
            self._profile = await self.validator.profile() or self._profile
            self._profile_due_at = time.monotonic() + _PROFILE_SECONDS
        return ValidatorId(self.validator.address, self._profile)

    async def validate(self, sample: AuditedAnswer) -> ValidationResponse | FailedTry:
        try:
            result = await self._ask(sample)
        except Trouble as trouble:
            return self._note(trouble)
        self._next_rest = _FIRST_REST_SECONDS
        if result.reason in _MAY_PASS:
            cause = str(result.reason)
            return FailedTry(self.validator.address, cause, result.detail or cause)
        return result

    async def _ask(self, sample: AuditedAnswer) -> ValidationResponse:
        body, route = (
            sample.body() | {"per_position": True, "record": True},
            Route(f"/v1/{sample.route}"),
        )
        try:
            return await self.validator.validate(body, route)
        except Trouble as trouble:
            if trouble.cause is not Cause.REFUSED:
                raise
        # If it takes the same request with an empty reply, the reply is to blame.
        await self.validator.validate(body | {"response": "{}"}, route)
        try:
            return await self.validator.validate(
                body, route
            )  # The refusal may be over.
        except Trouble as trouble:
            if trouble.cause is not Cause.REFUSED:
                raise
            reason = Reason.MALFORMED_RESPONSE
            return ValidationResponse(
                verdict=reason.verdict,
                reason=reason,
                fault=reason.fault,
                detail=f"The validator cannot take the provider's reply. {trouble}",
                draw=Draw(sample.draw),
            )

    def _note(self, trouble: Trouble) -> FailedTry:
        setback = FailedTry(self.validator.address, str(trouble.cause), str(trouble))
        rest = min(trouble.retry_after, _LONGEST_RETRY_AFTER_SECONDS)
        if trouble.cause in OUTAGES and not self.rests_after:
            rest = max(rest, self._next_rest)
            self._next_rest = min(2 * self._next_rest, _LONGEST_REST_SECONDS)
        if rest:
            self._setback = setback
            self._rests_until = max(self._rests_until, time.monotonic() + rest)
        self._profile_due_at = 0  # It may come back with another model.
        return setback
