# SPDX-License-Identifier: Apache-2.0
"""Picks answers, and gets them into the queue without ever failing a request."""

import asyncio
import secrets
import uuid
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.checking.background import first_line, warn
from vllm_audit.config.settings import Config
from vllm_audit.gateway.inspector import Inspector
from vllm_audit.standing.inspection import inspect
from vllm_audit.standing.summary import Summary
from vllm_audit.standing.upstreams import StandingNames
from vllm_audit.store.backlog import has_room
from vllm_audit.store.database import Database, DatabaseDown
from vllm_audit.store.queue import Queue
from vllm_audit.store.standings import ANSWERS, add_counts, summaries
from vllm_audit.store.verdicts import add_unjudged

# The most that the end of an answer waits for the database.
PATIENCE_SECONDS = 2
MAX_BACKLOG_BYTES = 64 * 2**20
_SUSPICION_FACTOR = 10
_MOST_TASKS = 1024
# It goes to the ledger, and is no counter.
_UNJUDGED = "unjudged"
_random = secrets.SystemRandom()


class Recorder:
    def __init__(self, config: Config, db: Database, queue: Queue) -> None:
        self._config, self._db, self._queue = config, db, queue
        self._threads = ThreadPoolExecutor(4)  # Its own, so that no page holds it up.
        self._counts: Counter[tuple[str, str]] = Counter()
        self._known: dict[str, Summary] = {}
        self._summaries = db.cached(partial(summaries, db, ()))
        self.names = StandingNames(config.providers)
        self._inspector, self._inspecting = Inspector(db), ThreadPoolExecutor(1)
        self._tasks: set[asyncio.Task[None]] = set()
        self._backlog_bytes = 0
        self._is_stalled = False
        self._next_sync = asyncio.Event()

    def skip(self, provider: str, cause: str) -> None:
        self._counts[provider, cause] += 1

    def count(self, provider: str, counts: Mapping[str, int]) -> None:
        self._counts.update({(provider, name): n for name, n in counts.items()})

    def pass_unaudited(self, provider: str, cause: str) -> None:
        """It weighs against `ok` as often as an answer would have been picked."""
        self.skip(provider, cause)
        if upstreams := self.upstreams_of(provider):  # Likely the one that it went to.
            members = self._known[provider], *upstreams
            provider = max(members, key=lambda s: s.standing.last_verdict_at).name
        self._counts[provider, _UNJUDGED] += self._is_drawn(provider)

    def upstreams_of(self, provider: str) -> list[Summary]:
        return self._known[provider].upstreams if provider in self._known else []

    def is_stopped(self, provider: str) -> bool:
        return provider in self._known and self._known[provider].is_stopped

    async def next_summary(self, provider: str) -> Summary | None:
        """One that has all that was saved and counted before this call."""
        await self._next_sync.wait()
        return None if self._is_stalled else self._known.get(provider)

    def _is_drawn(self, provider: str) -> bool:
        rate, known = self._config.sample_rate, self._known.get(provider)
        if not known or known.state != "ok":
            rate *= _SUSPICION_FACTOR
        return _random.random() < rate

    async def take(
        self, sample: AuditedAnswer, size: int, billed: Sequence[int]
    ) -> None:
        """Call it once the answer is complete. All are inspected, and some saved."""
        answer_id = uuid.uuid4().hex if self._is_drawn(sample.provider) else None
        if len(self._tasks) < _MOST_TASKS:
            self._start(self._inspect(sample, size, billed, answer_id))
        if answer_id:
            await self.save(sample, size, answer_id)
        else:  # The queue counts the others, as it stores them.
            self._counts[sample.provider, ANSWERS] += 1

    async def _inspect(
        self,
        sample: AuditedAnswer,
        size: int,
        billed: Sequence[int],
        answer_id: str | None,
    ) -> None:
        run, inspector = asyncio.get_running_loop().run_in_executor, self._inspector
        seen = await run(self._inspecting, inspect, sample, billed)
        may_store = not answer_id and self._config.sample_rate
        if may_store and inspector.needs_example(sample, seen):
            self._counts[sample.provider, ANSWERS] -= 1
            await self.save(sample, size, answer_id := uuid.uuid4().hex, True)
        inspector.add(sample, seen, answer_id)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _lose(self, sample: AuditedAnswer, cause: str) -> None:
        self.count(sample.provider, {ANSWERS: 1, cause: 1, _UNJUDGED: 1})

    async def save(
        self, sample: AuditedAnswer, size: int, answer_id: str, is_example: bool = False
    ) -> None:
        """It returns once the sample is stored, or soon if the database is in trouble.
        If it is cancelled, the saving goes on."""
        waiting = [group for known in self._known.values() for group in known.backlog]
        if not has_room(self._config, waiting, sample):
            return self._lose(sample, "queue_full")
        if self._backlog_bytes and self._backlog_bytes + size > MAX_BACKLOG_BYTES:
            return self._lose(sample, "database_down")
        self._backlog_bytes += size
        first_try = asyncio.Event()
        put = partial(self._queue.put, answer_id, sample, is_example)
        self._start(self._store(put, sample, size, first_try))
        patience = PATIENCE_SECONDS / (10 if self._is_stalled else 1)
        try:
            await asyncio.wait_for(first_try.wait(), patience)
        except TimeoutError:
            self._is_stalled = True

    async def _store(
        self,
        put: Callable[[], bool],
        sample: AuditedAnswer,
        size: int,
        first_try: asyncio.Event,
    ) -> None:
        try:
            while True:
                try:
                    await asyncio.get_running_loop().run_in_executor(self._threads, put)
                    self._is_stalled = False
                    return
                except DatabaseDown as error:
                    warn("The database is down", first_line(error))
                first_try.set()
                await asyncio.sleep(_random.uniform(1, 3))
        except Exception as error:
            warn("An answer could not be stored", type(error).__name__)
            self._lose(sample, "not_stored")
        finally:
            first_try.set()
            self._backlog_bytes -= size

    async def sync(self) -> None:
        """Write the counters, and read what other processes have found."""
        counts, self._counts = self._counts, Counter()
        synced, self._next_sync = self._next_sync, asyncio.Event()
        try:
            found = await asyncio.to_thread(self._write_and_read, counts)
            self._known, self._is_stalled = {each.name: each for each in found}, False
            self.names.update(found)
        except DatabaseDown:
            self._counts += counts
            self._is_stalled = True
            raise
        finally:
            synced.set()

    async def close(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=PATIENCE_SECONDS)
        try:
            await self.sync()
        except DatabaseDown:
            warn("Answers were lost with the database down", len(self._tasks))

    def _write_and_read(self, counts: Counter[tuple[str, str]]) -> list[Summary]:
        unjudged = {key: n for key, n in counts.items() if key[1] == _UNJUDGED and n}
        if others := {key: n for key, n in counts.items() if key[1] != _UNJUDGED}:
            with self._db.writing() as tx:
                for (name, _), count in sorted(unjudged.items()):
                    add_unjudged(self._db, tx, name, count)
                add_counts(self._db, tx, others)
        counts.clear()  # Or a failure below would have them written again.
        self._inspector.write()
        return self._summaries()
