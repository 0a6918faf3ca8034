# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit tap`. Only the relay runs on the event loop. Judging, printing and
writing have threads and processes of their own, and are dropped if they fall behind."""

import argparse
import asyncio
import itertools
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, suppress
from functools import partial
from io import FileIO
from typing import Generic, TypeVar

from aiohttp import web

from vllm_audit.checking.background import logger, warn
from vllm_audit.commands.arguments import SUMMARY_PATH
from vllm_audit.commands.serve import raise_file_limit
from vllm_audit.commands.service import listen
from vllm_audit.config.settings import Config
from vllm_audit.gateway.forwarding import error_reply
from vllm_audit.gateway.tap import Tap
from vllm_audit.web.access import guard, is_loopback
from vllm_verify.cli.check import listing, named_policy
from vllm_verify.cli.check.tally import Tally
from vllm_verify.cli.outcomes import Outcome
from vllm_verify.cli.processes import Task, check_on_processes
from vllm_verify.cli.terminal import json_line
from vllm_verify.client import new_session
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.saved.executors import find_executor
from vllm_verify.saved.records import Failure, Place, Unread, record_reader, unread
from vllm_verify.saved.splitting import Piece
from vllm_verify.wire.bare_jobs import BareJob

T = TypeVar("T")
_SOURCE = "tap"
_MOST_WAITING_BYTES = 256 * 2**20
# The node may be on the same machine, and comes first.
_NICENESS = 10
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


class Backlog(Generic[T]):
    """A queue with a thread that works through it. To offer it an item never waits."""

    def __init__(self, work: Callable[[Iterator[T]], None]) -> None:
        self._items: queue.SimpleQueue[tuple[T, int] | None] = queue.SimpleQueue()
        # Each is written by one thread only.
        self._bytes_in = self._bytes_out = 0
        self._thread = threading.Thread(target=work, args=(self._taken(),), daemon=True)
        self._thread.start()

    def offer(self, item: T, size: int) -> bool:
        if has_room := self._bytes_in - self._bytes_out < _MOST_WAITING_BYTES:
            self._bytes_in += size
            self._items.put((item, size))
        return has_room

    async def finish(self) -> None:
        self._items.put(None)
        await asyncio.to_thread(self._thread.join)

    def _taken(self) -> Iterator[T]:
        for item, size in iter(self._items.get, None):
            self._bytes_out += size
            yield item


class _Task(Task):
    def __call__(self, read: Unread) -> Outcome:
        """A command may crash on one record, but the tap has to go on."""
        try:
            return super().__call__(read)
        except Exception as error:
            return Failure(read.place, f"The judge failed: {type(error).__name__}.")


class Ledgers:
    """Judges records as `check` does."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._numbers = args, itertools.count(1)
        policy = named_policy(args)
        self._read = record_reader(BareJob, sampler=args.sampler, policy=policy)
        self.tally, self._lock = Tally(args, False, is_fleet=True), threading.Lock()
        self.backlog = Backlog(self._judge)

    def offer(self, executor: str | None, line: bytes) -> None:
        place = Place(_SOURCE, next(self._numbers))
        record = unread(place, Piece(0, line.decode()), self._read)
        if not self.backlog.offer(record, len(line)):
            warn("Judging has fallen behind", "some replays are only counted.")
            own = find_executor(executor, None, _SOURCE)
            self._add(Failure(place, "Judging had fallen behind.", executor=own))

    def summary(self) -> str:
        with self._lock:
            self.tally.redraw_lines()
            return "\n".join(listing.summary_to_print(self.tally, self._args))

    def _judge(self, records: Iterator[Unread]) -> None:
        task = _Task(PRODUCTION, None, False, self._args.defaults)
        try:
            count = self._args.processes
            for outcome in check_on_processes(records, task, count, _NICENESS):
                self._add(outcome)
                if line := listing.line_to_print(outcome, self._args):
                    with suppress(OSError):  # The summary can still be asked for.
                        print(line)
        except Exception:
            logger.exception("Judging has stopped. The node's traffic still passes.")
            self.tally.stop("judging failed")

    def _add(self, outcome: Outcome) -> None:
        with self._lock:
            self.tally.add(outcome)


async def run(args: argparse.Namespace, config: Config) -> int:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop.set)
    raise_file_limit()
    args.precision = config.precision
    async with AsyncExitStack() as stack:
        output = None
        if args.output:  # It holds prompts, so nobody else may read it.
            file = FileIO(args.output, "a+", opener=partial(os.open, mode=0o600))
            output = Backlog(partial(_append, stack.enter_context(file)))
            stack.push_async_callback(output.finish)
        ledgers = Ledgers(args)
        stack.push_async_callback(ledgers.backlog.finish)

        def keep(executor: str | None, line: bytes) -> None:
            if output and not output.offer(line, len(line)):
                warn("Writing has fallen behind", "some records are not saved.")
            ledgers.offer(executor, line)

        tap = Tap(await stack.enter_async_context(new_session()), args.node, keep)
        address = await listen(_app(tap, ledgers), args.host, args.port, stack)
        ready = json_line({"object": "tap", "url": address})
        print(ready if args.json else f"The address for the validator: {address}")
        await stop.wait()
        for number in _STOP_SIGNALS:  # A second one does not wait for the backlog.
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)
    print(ledgers.summary())
    return ledgers.tally.exit_status()


def _app(tap: Tap, ledgers: Ledgers) -> web.Application:
    async def summary(request: web.Request) -> web.Response:
        if not is_loopback(request.remote):
            return error_reply(403, "The summary is served on loopback only.")
        return web.Response(text=await asyncio.to_thread(ledgers.summary) + "\n")

    app = web.Application(client_max_size=0)  # The node has its own limit.
    app.router.add_get(SUMMARY_PATH, partial(guard(None), handler=summary))
    app.router.add_route("*", "/{path:.*}", tap.relay)
    return app


def _append(file: FileIO, lines: Iterator[bytes]) -> None:
    for line in lines:
        try:
            size = os.fstat(file.fileno()).st_size
            is_cut = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            # After a full disk or a crash, a part of a line must not spoil this one.
            if file.write(b"\n" * is_cut + line) < len(line):
                raise OSError("the disk is full")
        except OSError as error:
            warn("A record was not saved", error)
