# SPDX-License-Identifier: Apache-2.0
"""Judges records that carry their own reference, on several processes."""

import asyncio
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from vllm_verify.choices import is_plain
from vllm_verify.commands.outcomes import Checked, Outcome, map_ahead
from vllm_verify.commands.similarity import measure_similarity
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.policy import BasePolicy
from vllm_verify.saved.records import Failure, Unread
from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.replay import read_replay
from vllm_verify.wire.request import Case


@dataclass(frozen=True)
class Task:
    """What a process does with each record. Decoding is much of the work."""

    policy: BasePolicy
    similarity_threshold: float | None
    is_for_report: bool

    def __call__(self, read: Unread) -> Outcome:
        if isinstance(record := read(), Failure):
            return record
        case, similarity = _with_replay_read(record.case), None
        record = replace(record, case=case)
        asked = replace(case, per_position=case.per_position or self.is_for_report)
        judging = Judge(None, self.policy).validate_case(asked, record.body["request"])
        try:
            result = _loop().run_until_complete(judging)
        except BadRequest as error:
            return Failure(record.place, str(error))
        if self.similarity_threshold is not None:
            similarity = measure_similarity(record, None, self.similarity_threshold)
        # To send all of it back would cost the one process that lists the results.
        response = case.response if self.is_for_report else None
        case = replace(case, response=response, reference=None, suspects={}, sent={})
        return Checked(replace(record, body={}, case=case), result, similarity)


def _with_replay_read(case: Case) -> Case:
    """Once, for the judge and the similarity. Each has its own words for a flaw."""
    with suppress(BadRequest):
        if is_plain(case) and case.reference is not None:
            return replace(case, reference=read_replay(case, case.reference))
    return case


def check_on_processes(
    records: Iterable[Unread], task: Task, count: int
) -> Generator[Outcome, None, None]:
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _start)
    try:
        yield from map_ahead(
            lambda r: pool.submit(task, r).result(), records, 2 * count
        )
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def _start() -> None:
    # A record is thousands of objects, which would each time set off many collections.
    gc.freeze()
    gc.set_threshold(50_000)
    # A process ends when the command says so, or has gone.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
