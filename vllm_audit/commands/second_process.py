# SPDX-License-Identifier: Apache-2.0
"""The process of `serve` that judges, and makes the pages.

Threads would share the gateway's GIL, and one large document holds that for a second.
This process keeps nothing outside the database, so it may be ended at any moment.
"""

import asyncio
import gc
import logging
import multiprocessing
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from vllm_audit.commands.service import running, warn_of_references
from vllm_audit.config.settings import Config
from vllm_audit.gateway.forwarding import TIMEOUT, Downstream, error_reply, passed_on
from vllm_audit.web.access import guard
from vllm_audit.web.actions import Actions
from vllm_audit.web.pages import Pages
from vllm_verify.cli.exits import CommandError
from vllm_verify.client import new_session


@asynccontextmanager
async def second_process(
    config: Config, on_exit: Callable[[], object]
) -> AsyncIterator[Handler]:
    """Yields what relays a request for a page. It may fork, so call it with no thread
    started and no connection open."""
    key, loop = secrets.token_hex(16), asyncio.get_running_loop()
    gc.freeze()  # The modules stay shared, and no collection has to go through them.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        base = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = multiprocessing.Process(target=_main, args=(config, listener, key))
        process.start()
    loop.add_reader(
        process.sentinel, lambda: (loop.remove_reader(process.sentinel), on_exit())
    )

    async def relay(request: web.Request) -> web.StreamResponse:
        own = {
            n: v for n in ("Accept", "Content-Type") if (v := request.headers.get(n))
        }
        try:
            async with http.request(
                request.method,
                URL(base + request.rel_url.raw_path_qs, encoded=True),
                headers=own | {"Authorization": f"Bearer {key}"},
                timeout=TIMEOUT,
                data=request.content if request.body_exists else None,
                allow_redirects=False,
            ) as reply:
                headers = passed_on(reply.headers)
                return await Downstream(request, reply, headers).pass_rest()
        except aiohttp.ClientError:
            return error_reply(503, "The auditor is stopping.")

    try:
        async with new_session() as http:
            yield relay
    finally:
        loop.remove_reader(process.sentinel)
        process.terminate()
        process.join()
    if (status := process.exitcode) != -signal.SIGTERM:
        raise CommandError(f"The process that judges has ended with status {status}.")


def _main(config: Config, listener: socket.socket, key: str) -> None:
    logging.basicConfig(format="vllm-audit: %(message)s")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The gateway drains first.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # A thread that holds the database's lock must not wait long for the GIL.
    sys.setswitchinterval(0.0005)
    # A long answer is millions of objects, with no cycle.
    gc.set_threshold(50_000, 2, 2)
    threading.Thread(target=_end_with_gateway, daemon=True).start()
    asyncio.run(_serve(config, listener, key))


def _end_with_gateway() -> None:
    if gateway := multiprocessing.parent_process():
        gateway.join()
        os._exit(0)


async def _serve(config: Config, listener: socket.socket, key: str) -> None:
    async with running(config) as service:
        app = web.Application(middlewares=[guard(key)])
        app.add_routes(Pages(config, service.db).routes())
        app.add_routes(Actions(config, service.db).routes())
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        service.start(warn_of_references(service.local))
        await asyncio.Event().wait()
