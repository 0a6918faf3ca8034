# SPDX-License-Identifier: Apache-2.0
"""Judges in this process, against the configured references."""

from collections.abc import Sequence
from typing import Any, TypeVar

import aiohttp

from vllm_audit.checking.budgets import is_left_out
from vllm_audit.checking.references import (
    judge_of,
    problem_with,
    read_policy,
    tolerance_of,
)
from vllm_audit.config.settings import ReferenceSettings
from vllm_audit.store.database import Database
from vllm_verify.cli.exits import CommandError
from vllm_verify.client import Cause, Trouble
from vllm_verify.judging.greedy import NO_LINEUP
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.policies.chosen import read_choice
from vllm_verify.references.any_server import AnyServer
from vllm_verify.references.chat.baseline import BaselineReference
from vllm_verify.references.chat.live import ChatReference
from vllm_verify.references.suspect_models import SuspectModel
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import BadRequest, CheckFailed, Fault, Reason, UnknownModel
from vllm_verify.wire.routes import Route

T = TypeVar("T")
_ANOTHER_MAY_SCORE = Reason.REFERENCE_FAILED, Reason.LIMIT_EXCEEDED
_ONLY_CHATS = (
    "The reference {} only chats. So only spot checks and other greedy answers are "
    "judged, each up to its first other token. It {}"
)
_OF_A_BASELINE = (
    "The baseline has {0.model}'s answers of {0.created_at:%Y-%m-%d}. Only answers to "
    "its own questions are judged."
)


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
        self.suspects = suspects
        self._judges = [judge_of(http, each, db, suspects) for each in settings] or [
            Judge(None, read_policy(policy or PRODUCTION.name), suspects)
        ]

    def _references(self, kind: type[T]) -> list[T]:
        references = (judge.reference for judge in self._judges)
        return [each for each in references if isinstance(each, kind)]

    async def judge(
        self, body: dict[str, Any], route: Route | None = None
    ) -> ValidationResponse:
        """By the first reference that has the model, works, and has room for it."""
        failed, unknown = [], []
        for judge in self._judges:
            try:
                result = await judge.validate(body, route)
            except UnknownModel as error:
                unknown.append(str(error))
                continue
            was_scored = body.get("reference") is None and not result.greedy
            if was_scored and _is_adverse(result):
                result = await _confirmed(result, judge.reference, body)
            if result.reason not in _ANOTHER_MAY_SCORE and not is_left_out(result):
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
        names = [each.model for each in self._references(AnyServer)]
        names += [each.model for each in self._references(BaselineReference)]
        return sorted(set(filter(None, names)))

    def baseline_for(self, model: str | None) -> BaselineReference | None:
        baselines = self._references(BaselineReference)
        return next((own for own in baselines if own.model == model), None)

    def chatting_for(self, model: str | None) -> ChatReference | None:
        """That model's reference, if it has been found only to chat."""
        servers = self._references(AnyServer)
        return next((own.chatting for own in servers if own.model == model), None)

    @property
    def limits(self) -> list[str]:
        """What each reference cannot check, as far as that is known by now."""
        chatting = (own for own in self._references(AnyServer) if own.why_only_chats)
        baselines = self._references(BaselineReference)
        return [
            *(_ONLY_CHATS.format(own.address, own.why_only_chats) for own in chatting),
            *(_OF_A_BASELINE.format(own.baseline) for own in baselines),
        ]

    async def require_ready(self) -> None:
        if problems := await self.examine() + await self.examine_suspects():
            raise CommandError(" ".join(problems))

    async def examine(self) -> list[str]:
        """What each reference lacks, if anything."""
        problems = []
        for reference in self._references(AnyServer):
            try:
                await reference.ready()
            except CheckFailed as failure:
                problems.append(f"{reference.address}: {failure.detail}")
        return problems

    async def examine_suspects(self) -> list[str]:
        scoring = [
            own.scoring for own in self._references(AnyServer) if not own.chatting
        ]
        if self.suspects and self._judges[0].reference and not scoring:
            return [NO_LINEUP]
        return [
            f"The suspect {suspect.name} is refused. {problem}"
            for suspect in self.suspects
            if (problem := await problem_with(suspect, scoring))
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
    result: ValidationResponse, reference: object, body: dict[str, Any]
) -> ValidationResponse:
    if not isinstance(reference, AnyServer):  # Only a server can have changed.
        return result
    failed = ValidationResponse(draw=result.draw, digest=result.digest)
    chosen = body.get("policy")
    tolerance = tolerance_of(read_choice(chosen)) if chosen else None
    with failed.concluding():
        await reference.confirm(tolerance)
        return result
    return failed
