# SPDX-License-Identifier: Apache-2.0
"""Asks the configured validators, in turn, until one gives a verdict."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from vllm_audit.checking.seat import Seat, Validator
from vllm_audit.sample import Sample
from vllm_audit.store.doubts import Judge
from vllm_audit.store.health import Setback
from vllm_verify.client import Cause
from vllm_verify.result import ValidationResponse


class Outcome(NamedTuple):
    """It has a verdict or an obstacle."""

    setbacks: list[Setback]
    """What this try adds to the validators' health."""
    verdict: tuple[ValidationResponse, Judge] | None = None
    obstacle: Setback | None = None


class Validators:
    def __init__(self, validators: Sequence[Validator]) -> None:
        self._seats = deque(map(Seat, validators))

    @property
    def addresses(self) -> set[str]:
        return {seat.validator.address for seat in self._seats}

    @property
    def are_resting(self) -> bool:
        return all(seat.rests_after for seat in self._seats)

    async def validate(self, sample: Sample) -> Outcome:
        self._seats.rotate()
        setbacks, resting, excuses = [], [], []
        for seat in list(self._seats):
            if earlier := seat.rests_after:
                resting.append(earlier)
            elif isinstance(found := await seat.validate(sample), Setback):
                setbacks.append(found)
            elif found.fault == "validator":
                # Another may have the profile, or more context.
                excuses.append((found, await seat.judge()))
            else:
                return Outcome(_of_health(setbacks), (found, await seat.judge()))
        obstacles = sorted(setbacks + resting, key=_how_final)
        if excuses and all(map(_how_final, obstacles)):
            return Outcome(_of_health(setbacks), excuses[0])
        return Outcome(setbacks, obstacle=obstacles[0])

    async def profiles(self) -> set[str]:
        asked = (seat.validator.profile() for seat in self._seats)
        return set(filter(None, await asyncio.gather(*asked)))


def _how_final(setback: Setback) -> int:
    """0 for what may pass. One that has the model and refuses says the most."""
    return {Cause.REFUSED.value: 1, Cause.UNKNOWN_MODEL.value: 2}.get(setback.cause, 0)


def _of_health(setbacks: list[Setback]) -> list[Setback]:
    """There is nothing wrong in lacking a model that another validator has."""
    return [each for each in setbacks if each.cause != Cause.UNKNOWN_MODEL]
