# SPDX-License-Identifier: Apache-2.0
"""Judges in this process, against the configured references."""

from collections.abc import Sequence
from typing import Any

import aiohttp

from vllm_audit.checking.references import problem_with, served_reference, tolerance_of
from vllm_audit.config.settings import ReferenceSettings
from vllm_audit.store.database import Database
from vllm_verify.cli.exits import CommandError
from vllm_verify.client import Cause, Trouble
from vllm_verify.judging.judge import Judge
from vllm_verify.judging.lineup_control import ControlledJudge
from vllm_verify.policies.built_in import PRODUCTION, load_policy
from vllm_verify.policies.chosen import read_choice
from vllm_verify.policies.policy import Policy
from vllm_verify.references.served import ServedReference
from vllm_verify.references.suspect_models import SuspectModel
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import BadRequest, CheckFailed, Fault, Reason, UnknownModel
from vllm_verify.wire.routes import Route


class LocalValidator:
    """It can stand where a validator's Client does."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        settings: Sequence[ReferenceSettings],
        db: Database | None = None,
        policy: str | None = None,
        suspects: Sequence[SuspectModel] = (),
    ) -> None:
        """With no reference, it judges by `policy` the records that carry their own.
        With no `db`, tokens are counted only while the process lasts."""
        self.address = ", ".join(each.name for each in settings) or "no server"
        self._references: list[ServedReference] = []
        self._judges: list[Judge] = []
        self.suspects = suspects
        for each in settings:
            own = read_policy(each.policy)
            self._references.append(reference := served_reference(http, each, own, db))
            self._judges.append(ControlledJudge(reference, own, suspects))
        if not settings:
            own = read_policy(policy or PRODUCTION.name)
            self._judges.append(Judge(None, own, suspects))

    async def judge(
        self, body: dict[str, Any], route: Route | None = None
    ) -> ValidationResponse:
        """By the first reference that has the model, and works."""
        failed, unknown = [], []
        for judge in self._judges:
            try:
                result = await judge.validate(body, route)
            except UnknownModel as error:
                unknown.append(str(error))
                continue
            if body.get("reference") is None and _is_adverse(result):
                result = await _confirmed(result, judge.reference, body)
            if result.reason is not Reason.REFERENCE_FAILED:
                return result
            failed.append(result)
        if not failed:
            raise UnknownModel(" ".join(unknown))
        return failed[0]

    async def validate(
        self, body: dict[str, Any], route: Route | None = None
    ) -> ValidationResponse:
        try:
            return await self.judge(body, route)
        except UnknownModel as error:
            raise Trouble(Cause.UNKNOWN_MODEL, str(error)) from None
        except BadRequest as error:
            raise Trouble(Cause.REFUSED, str(error)) from None

    async def profile(self) -> None:
        """Only the fork has one."""

    @property
    def models(self) -> list[str]:
        """Those that are known by now."""
        return sorted({name for each in self._references if (name := each.model)})

    async def require_ready(self) -> None:
        if problems := await self.examine() + await self.examine_suspects():
            raise CommandError(" ".join(problems))

    async def examine(self) -> list[str]:
        """What each reference lacks, if anything."""
        problems = []
        for reference in self._references:
            try:
                await reference.ready()
            except CheckFailed as failure:
                problems.append(f"{reference.address}: {failure.detail}")
        return problems

    async def examine_suspects(self) -> list[str]:
        return [
            f"The suspect {suspect.name} is refused. {problem}"
            for suspect in self.suspects
            if (problem := await problem_with(suspect, self._references))
        ]


def _is_adverse(result: ValidationResponse) -> bool:
    return any(
        each.fault not in (None, Fault.VALIDATOR)
        or each.findings
        or any(entry.log10_evidence > 0 for entry in each.lineup)
        or (each.distance and each.distance.log10_evidence > 0)
        for each in result.choices or [result]
    )


async def _confirmed(
    result: ValidationResponse, reference: Any, body: dict[str, Any]
) -> ValidationResponse:
    failed = ValidationResponse(draw=result.draw, digest=result.digest)
    chosen = body.get("policy")
    tolerance = tolerance_of(read_choice(chosen)) if chosen else None
    with failed.concluding():
        await reference.confirm(tolerance)
        return result
    return failed


def read_policy(name: str) -> Policy:
    try:
        return load_policy(name)
    except ValueError as error:
        raise CommandError(str(error)) from None
