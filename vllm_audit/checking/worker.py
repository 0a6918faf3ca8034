# SPDX-License-Identifier: Apache-2.0
"""Gets each queued answer its verdict, and tells the webhook what has changed."""

import asyncio
import time
from asyncio import to_thread

import aiohttp

from vllm_audit.checking.validators import REFUSALS, Validators
from vllm_audit.config import Config
from vllm_audit.repeat import repeat, warn
from vllm_audit.store.database import Database
from vllm_audit.store.notices import RETRY_SECONDS, claim_notice, finish_notice
from vllm_audit.store.queue import LEASE_SECONDS, Job, Queue
from vllm_verify.client import Cause, Trouble
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import Reason

_IDLE_SECONDS = 0.5
_MAX_ATTEMPTS = 5


class Worker:
    def __init__(
        self,
        config: Config,
        db: Database,
        http: aiohttp.ClientSession,
        validators: Validators,
    ) -> None:
        self._config, self._db, self._queue = config, db, Queue(db)
        self._http, self._validators = http, validators
        self.unavailable_since: float | None = None

    async def run(self) -> None:
        config = self._config
        async with asyncio.TaskGroup() as tasks:
            for _ in range(config.concurrency if config.can_judge else 0):
                tasks.create_task(repeat(self._check_one, _IDLE_SECONDS))
            tasks.create_task(repeat(self._forget, 10))
            if config.webhook:
                tasks.create_task(repeat(self._notify, _IDLE_SECONDS))

    async def _check_one(self) -> bool:
        queue = self._queue
        if (job := await to_thread(queue.claim)) is None:
            return False
        try:
            result = await self._validate(job)
        except Trouble as trouble:
            warn(f"A validator gave no verdict ({trouble.cause})", trouble)
            if trouble.cause in REFUSALS:
                await to_thread(queue.skip, job, REFUSALS[trouble.cause])
            elif trouble.cause not in (Cause.BROKEN, Cause.TIMED_OUT):
                self.unavailable_since = self.unavailable_since or time.monotonic()
                await to_thread(queue.postpone, job, 2)
                return False
            elif job.attempts + 1 < _MAX_ATTEMPTS:
                await to_thread(queue.postpone, job, 4**job.attempts, True)
            else:
                await to_thread(queue.skip, job, "validator_failed")
        else:
            await to_thread(queue.conclude, job, _with_lapse(result, job.sample.lapse))
        self.unavailable_since = None
        return True

    async def _validate(self, job: Job) -> ValidationResponse:
        async def renew() -> None:
            await asyncio.sleep(LEASE_SECONDS / 3)
            await to_thread(self._queue.postpone, job, LEASE_SECONDS)

        renewing = asyncio.create_task(repeat(renew, 0))
        try:
            return await self._validators.validate(job.sample)
        finally:
            renewing.cancel()

    async def _forget(self) -> None:
        kept = 3600 * self._config.keep_honest_hours
        await to_thread(self._queue.forget_honest, time.time() - kept)

    async def _notify(self) -> bool:
        if (notice := await to_thread(claim_notice, self._db)) is None:
            return False
        notice_id, body = notice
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


def _with_lapse(result: ValidationResponse, lapse: str | None) -> ValidationResponse:
    """Its evidence still counts, but a provider gains no `honest` by offering less."""
    if lapse is None or result.verdict == "fraud":
        return result
    choices = result.choices and [_with_lapse(each, lapse) for each in result.choices]
    reason = Reason.OFFERS_LESS
    changes = {"verdict": reason.verdict, "reason": reason, "fault": reason.fault}
    return result.model_copy(update=changes | {"detail": lapse, "choices": choices})
