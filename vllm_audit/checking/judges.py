# SPDX-License-Identifier: Apache-2.0
"""Judges in this process, against the configured references."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

import aiohttp

from vllm_audit.config import ConfigError, ReferenceSettings
from vllm_audit.store.database import Database, DatabaseDown
from vllm_audit.store.spending import add_tokens
from vllm_verify.client import Cause, Client, Trouble
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import PRODUCTION, load_policy, with_noise_model
from vllm_verify.policies.chosen import read_choice
from vllm_verify.policies.policy import BasePolicy
from vllm_verify.references.served import ServedReference
from vllm_verify.references.served.connection import Connection, NotServed
from vllm_verify.references.served.local_tokenizer import LocalTokenizer
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import BadRequest, Fault, Finding, Reason, UnknownModel
from vllm_verify.wire.routes import Route

# In nats. A reference may differ from itself by what the policy grants, within these.
_LEAST_TOLERANCE, _MOST_TOLERANCE = 0.02, 0.3


class Judges:
    """It can stand where a validator's Client does."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        settings: Sequence[ReferenceSettings],
        db: Database | None = None,
        policy: str | None = None,
    ) -> None:
        """With no reference, it judges by `policy` the records that carry their own.
        With no `db`, tokens are counted only while the process lasts."""
        self.address = ", ".join(each.name for each in settings) or "no server"
        self._references: list[ServedReference] = []
        self._judges: list[Judge] = []
        for each in settings:
            own = read_policy(each.policy)
            self._references.append(reference := _reference(http, each, own, db))
            self._judges.append(Judge(reference, own))
        if not settings:
            self._judges.append(Judge(None, read_policy(policy or PRODUCTION.name)))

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

    async def examine(self) -> list[str]:
        """What each reference lacks, if anything."""
        problems = []
        for reference in self._references:
            try:
                await reference.ready()
            except Finding as finding:
                problems.append(f"{reference.address}: {finding.detail}")
        return problems


def _is_adverse(result: ValidationResponse) -> bool:
    return any(
        each.fault not in (None, Fault.VALIDATOR)
        or each.findings
        or (each.distance and each.distance.log10_evidence > 0)
        for each in result.choices or [result]
    )


async def _confirmed(
    result: ValidationResponse, reference: Any, body: dict[str, Any]
) -> ValidationResponse:
    failed = ValidationResponse(draw=result.draw, digest=result.digest)
    chosen = body.get("policy")
    tolerance = _tolerance(read_choice(chosen)) if chosen else None
    with failed.concluding():
        await reference.confirm(tolerance)
        return result
    return failed


def read_policy(name: str) -> BasePolicy:
    try:
        return load_policy(name)
    except ValueError as error:
        raise ConfigError(str(error)) from None


def _reference(
    http: aiohttp.ClientSession,
    settings: ReferenceSettings,
    policy: BasePolicy,
    db: Database | None,
) -> ServedReference:
    try:
        tokenizer = LocalTokenizer(settings.tokenizer) if settings.tokenizer else None
    except ValueError as error:
        raise ConfigError(str(error)) from None
    client = Client(http, settings.url, settings.authorization, settings.timeout)
    count = partial(_count, db, settings.name) if db else None
    return ServedReference(
        Connection(client, settings.daily_budget, count),
        model=settings.model,
        own_name=settings.reference_model,
        tokenizer=tokenizer,
        tolerance=_tolerance(policy),
    )


def _tolerance(policy: BasePolicy) -> float:
    nats = with_noise_model(policy).noise.nats
    return min(max(nats, _LEAST_TOLERANCE), _MOST_TOLERANCE)


async def _count(db: Database, name: str, tokens: int) -> int:
    try:
        return await asyncio.to_thread(add_tokens, db, name, tokens)
    except DatabaseDown:
        raise NotServed("is sent nothing while its tokens cannot be counted.") from None
