# SPDX-License-Identifier: Apache-2.0
"""Asks the configured validators, in turn, until one gives a verdict."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.checking.budgets import is_left_out
from vllm_audit.checking.validator_backoff import ValidatorBackoff
from vllm_audit.store.doubted_validators import ValidatorId
from vllm_audit.store.health import FailedTry
from vllm_verify.client import Cause, ValidatorClient
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import Reason


class Attempt(NamedTuple):
    """It has a verdict or an obstacle."""

    failures: list[FailedTry]
    """What this try adds to the validators' health."""
    verdict: tuple[ValidationResponse, ValidatorId] | None = None
    obstacle: FailedTry | None = None


class Validators:
    def __init__(self, validators: Sequence[ValidatorClient]) -> None:
        self._backoffs = deque(map(ValidatorBackoff, validators))

    @property
    def addresses(self) -> set[str]:
        return {backoff.validator.address for backoff in self._backoffs}

    @property
    def are_resting(self) -> bool:
        return all(backoff.rests_after for backoff in self._backoffs)

    def silent_for(self, seconds: float) -> set[str]:
        """The addresses of those that have owed a verdict so long, and given none."""
        since = time.monotonic() - seconds
        return {b.validator.address for b in self._backoffs if b.silent_since < since}

    async def validate(self, sample: AuditedAnswer) -> Attempt:
        self._backoffs.rotate()
        failures, resting, excuses = [], [], []
        for backoff in list(self._backoffs):
            if earlier := backoff.rests_after:
                resting.append(earlier)
            elif isinstance(found := await backoff.validate(sample), FailedTry):
                failures.append(found)
            elif found.fault == "validator" and not _is_sampled(found):
                # Another may have the profile, or more context.
                excuses.append((found, await backoff.identity()))
            else:
                return Attempt(_of_health(failures), (found, await backoff.identity()))
        obstacles = sorted(failures + resting, key=_how_final)
        if excuses and all(map(_how_final, obstacles)):
            return Attempt(_of_health(failures), excuses[0])
        return Attempt(failures, obstacle=obstacles[0])

    async def profiles(self) -> set[str]:
        asked = (backoff.validator.profile() for backoff in self._backoffs)
        return set(filter(None, await asyncio.gather(*asked)))


def _is_sampled(result: ValidationResponse) -> bool:
    """Whether some choices were scored, and the others left out on purpose."""
    return result.reason is Reason.NOT_SAMPLED and not is_left_out(result)


def _how_final(failure: FailedTry) -> int:
    """0 for what may pass. One that has the model and refuses says the most."""
    return {Cause.REFUSED.value: 1, Cause.UNKNOWN_MODEL.value: 2}.get(failure.cause, 0)


def _of_health(failures: list[FailedTry]) -> list[FailedTry]:
    """There is nothing wrong in lacking a model that another validator has."""
    return [each for each in failures if each.cause != Cause.UNKNOWN_MODEL]
