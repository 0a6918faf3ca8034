# SPDX-License-Identifier: Apache-2.0
"""One validator: whose fault its failures are, and how long to leave it alone."""

import math
import time
from functools import partial

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.standing.validator_health import OUTAGES
from vllm_audit.store.doubted_validators import ValidatorId
from vllm_audit.store.health import FailedTry
from vllm_verify.backoff import Backoff
from vllm_verify.client import Cause, Trouble, ValidatorClient
from vllm_verify.references.served.backoff import GIVEN_UP
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import Reason

# The same validator may well judge the same answer later.
_MAY_PASS = (
    *(Reason.SELF_CHECK_FAILED, Reason.VALIDATOR_ERROR),
    *(Reason.DISTANCE_UNAVAILABLE, Reason.REFERENCE_FAILED),
)
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.5, 15
_LONGEST_RETRY_AFTER_SECONDS = 3600
_PROFILE_SECONDS = 5


class ValidatorBackoff:
    def __init__(self, validator: ValidatorClient) -> None:
        self.validator = validator
        self._failure: FailedTry | None = None
        self._rest = Backoff(_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS)
        self._profile, self._profile_due_at = "", 0.0
        self._in_flight, self.silent_since = 0, math.inf

    @property
    def rests_after(self) -> FailedTry | None:
        """Why it is not to be asked now."""
        return self._failure if self._rest.seconds_left else None

    async def identity(self) -> ValidatorId:
        if time.monotonic() >= self._profile_due_at:
            self._profile = await self.validator.profile() or self._profile
            self._profile_due_at = time.monotonic() + _PROFILE_SECONDS
        return ValidatorId(self.validator.address, self._profile)

    async def validate(self, sample: AuditedAnswer) -> ValidationResponse | FailedTry:
        self._in_flight += 1
        self.silent_since = min(self.silent_since, time.monotonic())
        try:
            result = await self._request_verdict(sample)
        except Trouble as trouble:
            return self._note(trouble)
        finally:
            self._in_flight -= 1
            self.silent_since = time.monotonic() if self._in_flight else math.inf
        self._rest.pauses = 0
        if result.reason in _MAY_PASS:
            cause = str(result.reason)
            if GIVEN_UP in (result.detail or ""):
                cause = Cause.REFUSED
            return FailedTry(self.validator.address, cause, result.detail or cause)
        return result

    async def _request_verdict(self, sample: AuditedAnswer) -> ValidationResponse:
        body = sample.body() | {"per_position": True, "record": True}
        validate = partial(self.validator.validate, route=sample.route)
        try:
            return await validate(body)
        except Trouble as trouble:
            if trouble.cause is not Cause.REFUSED:
                raise
        # If it takes the same request with an empty reply, the reply is to blame.
        await validate(body | {"response": "{}"})
        try:
            return await validate(body)  # The refusal may be over.
        except Trouble as trouble:
            if trouble.cause is not Cause.REFUSED:
                raise
            reason = Reason.MALFORMED_RESPONSE
            return ValidationResponse(
                verdict=reason.verdict,
                reason=reason,
                fault=reason.fault,
                detail=f"The validator cannot take the provider's reply. {trouble}",
                draw=sample.draw,
            )

    def _note(self, trouble: Trouble) -> FailedTry:
        failure = FailedTry(self.validator.address, str(trouble.cause), str(trouble))
        if trouble.cause in OUTAGES and not self.rests_after:
            self._failure = failure
            self._rest.pause()
        if seconds := min(trouble.retry_after, _LONGEST_RETRY_AFTER_SECONDS):
            self._failure = failure
            self._rest.wait_at_least(seconds)
        self._profile_due_at = 0  # It may come back with another model.
        return failure
