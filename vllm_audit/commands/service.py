# SPDX-License-Identifier: Apache-2.0
"""Puts the parts together, and takes them down again."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Collection, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from vllm_audit.checking import pings
from vllm_audit.checking.background import first_line, logger, repeat, warn
from vllm_audit.checking.lineups import ClientWithLineup
from vllm_audit.checking.local_validator import LocalValidator
from vllm_audit.checking.references import served_suspects
from vllm_audit.checking.validators import Validators
from vllm_audit.checking.worker import Worker
from vllm_audit.config.routers import split_standing
from vllm_audit.config.settings import Config
from vllm_audit.gateway.anthropic import errors_in_clients_shape
from vllm_audit.gateway.pins import Pins
from vllm_audit.gateway.planning import RequestPlanner
from vllm_audit.gateway.recorder import Recorder
from vllm_audit.gateway.relay import MAX_REQUEST_BYTES, Gateway
from vllm_audit.gateway.spot_checks import SpotChecks
from vllm_audit.logs.feed import LiteLLMFeed
from vllm_audit.standing.summary import Summary
from vllm_audit.store.database import Database, DatabaseDown
from vllm_audit.store.queue import Owner, Queue
from vllm_audit.store.standings import summaries
from vllm_audit.web.access import guard
from vllm_verify.client import new_session
from vllm_verify.display.text import printable

_DRAIN_SECONDS = 10
_PATIENCE_SECONDS = 20
_SYNC_SECONDS = 0.5
_MOST_THREADS = 2048


class Service:
    def __init__(
        self, config: Config, db: Database, stack: AsyncExitStack, owner: Owner | None
    ) -> None:
        self.config, self.db, self.stack = config, db, stack
        self.http = http = new_session()
        stack.push_async_callback(http.close)
        suspects = served_suspects(http, config, db)
        self.local = local = LocalValidator(http, config.references, db, None, suspects)
        remote = [ClientWithLineup(http, v, suspects, db) for v in config.validators]
        self.validators = Validators([*remote, local] if config.references else remote)
        self.queue = Queue(db, owner)
        self.worker = Worker(config, db, self.queue, http, self.validators)

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self.stack.callback(asyncio.create_task(work).cancel)

    async def summaries(self, names: Collection[str]) -> list[Summary]:
        """Of these providers, and of their upstreams."""
        found = await asyncio.to_thread(summaries, self.db, self.config.providers)
        return [each for each in found if split_standing(each.name)[0] in names]

    async def until_checked(self, provider: str | None = None) -> bool:
        """Wait for the run's own answers, or for those of one provider. False if the
        validators keep failing some."""
        read_backlog = self.db.cached(self.queue.backlog)
        while backlog := [
            group
            for group in await asyncio.to_thread(read_backlog)
            if provider in (None, split_standing(group.provider)[0])
        ]:
            since = self.worker.failing_since
            is_late = since and time.monotonic() - since > _PATIENCE_SECONDS
            all_failed = all(group.trouble for group in backlog)
            if is_late and (all_failed or self.validators.are_resting):
                return False
            await asyncio.sleep(0.1)
        return True

    async def listen(
        self, host: str, port: int, key: str | None, pages: Handler | None = None
    ) -> str:
        """Start the gateway, and return its address. `pages` gets all other paths."""
        config, db, http = self.config, self.db, self.http
        pins = Pins(config, db, http, self.validators)
        self.recorder = recorder = Recorder(config, db, self.queue)
        planner = RequestPlanner(config, pins)
        spot_checks = None
        if config.spot_checks:
            spot_checks = SpotChecks(recorder, planner, self.local.baseline_for)
        gateway = Gateway(config, http, recorder, planner, bool(key), spot_checks)
        with suppress(*DatabaseDown):  # What providers are held to, before any request.
            await pins.sync()
            await recorder.sync()
        self.stack.push_async_callback(recorder.close)
        if spot_checks:
            self.stack.callback(spot_checks.close)
        self.start(repeat(recorder.sync, _SYNC_SECONDS))
        self.start(repeat(pins.sync, _SYNC_SECONDS))

        app = web.Application(
            middlewares=[errors_in_clients_shape, guard(key)],
            client_max_size=MAX_REQUEST_BYTES,
        )
        app.router.add_route("*", "/{name:[^/]+}/v1/{route:.*}", gateway.relay)
        app.router.add_post("/logs/litellm", LiteLLMFeed(config, recorder).receive)
        if pages:
            app.router.add_route("*", "/{page:.*}", pages)
        return await listen(app, host, port, self.stack)


async def listen(
    app: web.Application, host: str, port: int, stack: AsyncExitStack
) -> str:
    """Serve until `stack` closes, and return the address."""
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=_DRAIN_SECONDS,
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, host, port, backlog=2048).start()
    name = f"[{host}]" if ":" in host else host
    return f"http://{name}:{runner.addresses[0][1]}"


async def warn_of_references(local: LocalValidator) -> None:
    """Now, and not when the first answer comes."""
    for problem in await local.examine():
        logger.warning("%s Answers will wait for it.", printable(problem))
    for problem in local.limits + await local.examine_suspects():
        logger.warning("%s", printable(problem))


@asynccontextmanager
async def running(
    config: Config, is_one_run: bool = False, has_worker: bool = True
) -> AsyncIterator[Service]:
    """The worker of one run touches only the run's own answers."""
    # Looking up a provider's host takes one of these, and must not wait behind those
    # that a locked database holds. They start only as they are needed.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_MOST_THREADS))
    async with AsyncExitStack() as stack:
        stack.callback((db := Database(config.db)).close)
        try:
            db.migrate()
        except DatabaseDown as error:
            if is_one_run or db.is_sqlite:
                raise
            warn("The database is down", first_line(error))
        owner = Owner(uuid.uuid4().hex, 3600 * config.keep_honest_hours)
        service = Service(config, db, stack, owner if is_one_run else None)
        if has_worker:
            service.start(service.worker.run())
        if has_worker and service.worker.slots and not is_one_run:
            judges = service.http, service.validators, service.local.address
            ping = partial(pings.ping, config, db, *judges)
            service.start(repeat(ping, pings.EVERY_SECONDS))
        yield service
