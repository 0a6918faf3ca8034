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
from vllm_verify.cli.outcomes import Checked, Outcome, map_ahead
from vllm_verify.cli.similarity import measure_similarity
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.policy import Policy
from vllm_verify.saved.records import Failure, Unread
from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.recorded_logprobs import read_recorded_logprobs
from vllm_verify.wire.request import Job


@dataclass(frozen=True)
class Task:
    """What a process does with each record. Decoding is much of the work."""

    policy: Policy
    similarity_threshold: float | None
    is_for_report: bool

    def __call__(self, read: Unread) -> Outcome:
        if isinstance(record := read(), Failure):
            return record
        job, similarity = _with_replay_read(record.job), None
        record = replace(record, job=job)
        asked = replace(job, per_position=job.per_position or self.is_for_report)
        judging = Judge(None, self.policy).validate_job(asked)
        try:
            result = _loop().run_until_complete(judging)
        except BadRequest as error:
            return Failure(record.place, str(error))
        if self.similarity_threshold is not None:
            similarity = measure_similarity(record, None, self.similarity_threshold)
        # To send all of it back would cost the one process that lists the results.
        response = job.response if self.is_for_report else None
        job = replace(job, response=response, reference=None, suspects={}, sent={})
        return Checked(replace(record, body={}, job=job), result, similarity)


def _with_replay_read(job: Job) -> Job:
    """Once, for the judge and the similarity. Each has its own words for a flaw."""
    with suppress(BadRequest):
        if is_plain(job) and job.reference is not None:
            return replace(job, reference=read_recorded_logprobs(job, job.reference))
    return job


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
