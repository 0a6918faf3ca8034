# SPDX-License-Identifier: Apache-2.0
"""Gets each queued answer its verdict, and tells the webhook what has changed."""

import asyncio
import time
from asyncio import to_thread
from collections.abc import Awaitable, Callable, Collection
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import aiohttp

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.checking.background import repeat, warn
from vllm_audit.checking.budgets import is_left_out, sampling
from vllm_audit.checking.validators import Attempt, Validators
from vllm_audit.config.routers import split_standing
from vllm_audit.config.settings import Config, Provider
from vllm_audit.store.database import Database
from vllm_audit.store.health import list_validators, note_failed_tries
from vllm_audit.store.queue import LEASE_SECONDS, Lease, Queue
from vllm_audit.store.retention import Retention
from vllm_audit.store.search_index import index_new_answers
from vllm_audit.store.standings import standings_of
from vllm_audit.store.webhook_outbox import (
    RETRY_SECONDS,
    announce_changes,
    claim_notice,
    finish_notice,
)
from vllm_verify.backoff import doubled
from vllm_verify.client import Cause
from vllm_verify.evidence.ledger import name_in_ledger
from vllm_verify.evidence.lines import hold_to_lines
from vllm_verify.evidence.trust import apply_trust, honest_nats
from vllm_verify.references.served.backoff import GIVEN_UP
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import Reason

_IDLE_SECONDS = 0.5
# A probe waits for each few verdicts before it goes on.
_IDLE_SECONDS_OF_A_RUN = 0.1
_LONGEST_WAIT_SECONDS = 300


class Worker:
    def __init__(
        self,
        config: Config,
        db: Database,
        queue: Queue,
        http: aiohttp.ClientSession,
        validators: Validators,
    ) -> None:
        self._config, self._db, self._queue = config, db, queue
        self._http, self._validators = http, validators
        self._retention = Retention(config, db)
        self._claiming, self._notifying = asyncio.Lock(), asyncio.Lock()
        self._retries = 0
        self.slots = config.concurrency if validators.addresses else 0
        self.failing_since: float | None = None

    async def run(self) -> None:
        steps: list[tuple[Callable[[], Awaitable[Any]], float]]
        steps = [(self._check_next, _IDLE_SECONDS)] * self.slots
        if self.slots:
            listing = partial(list_validators, self._db, self._validators.addresses)
            steps.append((partial(to_thread, listing), 60))
        if self._queue.owner_id is None:
            announce = self._db.cached(partial(announce_changes, self._db))
            steps.append((partial(to_thread, self._retention.apply), 10))
            steps.append((partial(to_thread, announce), 2))
            steps.append((partial(to_thread, index_new_answers, self._db), 1))
        if self._config.webhook:
            steps.append((self._notify, _IDLE_SECONDS))
        await asyncio.gather(*(repeat(*step) for step in steps))

    async def finish(self, names: Collection[str]) -> None:
        """End a run of `import` or `probe`, which had answers of these providers."""
        await to_thread(announce_changes, self._db, names, self._queue.owner_id)
        while self._config.webhook and await self._notify():
            pass
        while await to_thread(self._retention.drop_expired):
            pass

    async def _check_next(self) -> bool:
        idle = _IDLE_SECONDS_OF_A_RUN if self._queue.owner_id else _IDLE_SECONDS
        async with self._claiming:  # So one slot polls, and the others sleep.
            while (lease := await self._claim()) is None:
                await asyncio.sleep(idle)
            self._retries += (is_retry := lease.attempts > 0)
        try:
            return await self._check(lease)
        finally:
            self._retries -= is_retry

    async def _claim(self) -> Lease | None:
        if self._validators.are_resting:
            return None
        # Answers that time out again and again can fill only half of the slots.
        return await to_thread(self._queue.claim, 2 * self._retries < self.slots)

    async def _check(self, lease: Lease) -> bool:
        queue = self._queue
        if provider := self._settings_for(lease.sample):
            # It may have been queued under another.
            lease = lease._replace(sample=replace(lease.sample, policy=provider.policy))
        failures, verdict, obstacle = await self._validate(lease)
        for address, cause, detail in failures:
            warn(f"The validator {address} gave no verdict ({cause})", detail)
        if failures:
            await to_thread(note_failed_tries, self._db, failures)
        if verdict and is_left_out(verdict[0]):
            await to_thread(queue.leave_out, lease)
        elif verdict:
            result, validator = verdict
            result = _offering_less(result, lease.sample.lapse)
            await self._hold_to_what_is_honest(lease.sample, result)
            await to_thread(queue.conclude, lease, result, validator)
            self.failing_since = None
        elif obstacle and obstacle.cause == Cause.REFUSED:
            is_given_up = GIVEN_UP in obstacle.detail
            cause = "reference_failed" if is_given_up else "validator_refused"
            await to_thread(queue.refuse, lease, obstacle, cause)
        elif obstacle:
            self.failing_since = self.failing_since or time.monotonic()
            wait = doubled(1, lease.attempts, _LONGEST_WAIT_SECONDS)
            await to_thread(queue.postpone, lease, wait, obstacle.cause)
            # Or a long queue would hammer a broken validator.
            return not lease.attempts
        return True

    def _settings_for(self, answer: AuditedAnswer) -> Provider | None:
        return self._config.providers.get(split_standing(answer.provider)[0])

    async def _hold_to_what_is_honest(
        self, answer: AuditedAnswer, result: ValidationResponse
    ) -> None:
        config, model = self._config, answer.model or answer.request.get("model")
        names = [name for name, own in config.providers.items() if own.trusted]
        trusted = await to_thread(standings_of, self._db, names) if names else []
        apply_trust(result, [own.ledger for own in trusted], answer.provider in names)
        errors = (own.shared_errors.get(name_in_ledger(model)) for own in trusted)
        provider = self._settings_for(answer)
        precision = (provider and provider.precision) or config.precision
        hold_to_lines(result, precision, honest_nats(errors))

    async def _validate(self, lease: Lease) -> Attempt:
        async def renew() -> None:
            await asyncio.sleep(LEASE_SECONDS / 3)
            await to_thread(self._queue.renew, lease)

        renewing = asyncio.create_task(repeat(renew, 0))
        try:
            # A run has been told which answers to judge.
            with nullcontext() if self._queue.owner_id else sampling(lease.id):
                return await self._validators.validate(lease.sample)
        finally:
            renewing.cancel()

    async def _notify(self) -> bool:
        async with self._notifying:
            notice = await to_thread(claim_notice, self._db, self._queue.owner_id)
            return notice is not None and await self._deliver(*notice)

    async def _deliver(self, notice_id: str, body: str) -> bool:
        try:
            async with self._http.post(
                str(self._config.webhook),
                data=body,
                headers={"Content-Type": "application/json"},
                timeout=aiohttp.ClientTimeout(total=RETRY_SECONDS - 5),
                allow_redirects=False,
            ) as reply:
                problem = None if reply.status < 300 else f"it answered {reply.status}"
        except (aiohttp.ClientError, TimeoutError) as error:
            problem = type(error).__name__  # Its address may hold a secret.
        if problem:
            warn("The webhook failed", problem)
            return False
        await to_thread(finish_notice, self._db, notice_id)
        return True


def _offering_less(result: ValidationResponse, how: str | None) -> ValidationResponse:
    """Its evidence still counts, but a provider gains no `honest` by offering less."""
    if how is None or result.verdict == "fraud":
        return result
    choices = result.choices and [_offering_less(each, how) for each in result.choices]
    reason = Reason.OFFERS_LESS
    changes = {"verdict": reason.verdict, "reason": reason, "fault": reason.fault}
    return result.model_copy(update=changes | {"detail": how, "choices": choices})
