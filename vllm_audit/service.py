# SPDX-License-Identifier: Apache-2.0
"""Puts the parts together, and takes them down again."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp import web

from vllm_audit.checking.validators import Validators
from vllm_audit.checking.worker import Worker
from vllm_audit.config import Config
from vllm_audit.gateway.relay import MAX_REQUEST_BYTES, Gateway
from vllm_audit.repeat import first_line, warn
from vllm_audit.store.database import Database, DatabaseDown
from vllm_audit.store.standings import Summary, summaries
from vllm_audit.web.access import guard
from vllm_audit.web.pages import Pages

_DRAIN_SECONDS = 10
_MOST_THREADS = 2048


@dataclass
class Service:
    config: Config
    db: Database
    http: aiohttp.ClientSession
    validators: Validators
    worker: Worker
    stack: AsyncExitStack

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self.stack.callback(asyncio.create_task(work).cancel)

    async def summaries(self) -> list[Summary]:
        return await asyncio.to_thread(summaries, self.db, self.config.providers)

    async def listen(self, host: str, port: int, key: str | None) -> str:
        """Start the gateway and the page, and return their address."""
        gateway = Gateway(self.config, self.db, self.http, self.validators, bool(key))
        with suppress(*DatabaseDown):  # What providers are held to, before any request.
            await gateway.discovery.sync()
        self.stack.push_async_callback(gateway.recorder.close)
        self.start(gateway.run())

        app = web.Application(
            middlewares=[guard(key)], client_max_size=MAX_REQUEST_BYTES
        )
        app.router.add_route("*", "/{name:[^/]+}/v1/{route:.*}", gateway.relay)
        app.add_routes(Pages(self.config, self.db).routes())
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=_DRAIN_SECONDS,
        )
        await runner.setup()
        self.stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, host, port, backlog=2048).start()
        name = f"[{host}]" if ":" in host else host
        return f"http://{name}:{runner.addresses[0][1]}"


@asynccontextmanager
async def running(
    config: Config, needs_database: bool = False
) -> AsyncIterator[Service]:
    """With the worker started."""
    # Looking up a provider's host takes one of these, and must not wait behind those
    # that a locked database holds. They start only as they are needed.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_MOST_THREADS))
    async with AsyncExitStack() as stack:
        stack.callback((db := Database(config.db)).close)
        try:
            db.migrate()
        except DatabaseDown as error:
            if needs_database or db.is_sqlite:
                raise
            warn("The database is down", first_line(error))
        # It takes no proxy from the environment, and shares no cookie between apps.
        http = await stack.enter_async_context(
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        )
        validators = Validators(http, config.validators)
        worker = Worker(config, db, http, validators)
        service = Service(config, db, http, validators, worker, stack)
        service.start(worker.run())
        yield service
