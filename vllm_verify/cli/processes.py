# SPDX-License-Identifier: Apache-2.0
"""Judges records that carry their own reference, on several processes."""

import asyncio
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

from vllm_verify.choices import is_plain
from vllm_verify.cli.outcomes import Checked, Outcome, map_ahead
from vllm_verify.cli.similarity import measure_similarity
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.policy import Policy
from vllm_verify.saved.records import Failure, Unread
from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.recorded_logprobs import read_recorded_logprobs
from vllm_verify.wire.request import Job

_TRIES = 3


@dataclass(frozen=True)
class Task:
    """What a process does with each record. Decoding is much of the work."""

    policy: Policy
    similarity_threshold: float | None
    is_for_report: bool
    defaults: Mapping[str, float] | None = None
    """The model's, for what a request leaves out."""

    def __call__(self, read: Unread) -> Outcome:
        if isinstance(record := read(), Failure):
            return record
        job, similarity = _with_replay_read(record.job), None
        sampling = {**(self.defaults or {}), **job.request.sampling}
        job = replace(job, request=replace(job.request, sampling=sampling))
        record = replace(record, job=job)
        asked = replace(job, per_position=job.per_position or self.is_for_report)
        judging = Judge(None, self.policy).validate_job(asked)
        try:
            result = _loop().run_until_complete(judging)
        except BadRequest as error:
            return Failure(record.place, str(error), executor=record.executor)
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
    records: Iterable[Unread], task: Task, count: int, niceness: int = 0
) -> Generator[Outcome, None, None]:
    """One that is killed takes the whole pool with it, so then there is a new one."""
    spawn = multiprocessing.get_context("spawn")
    new_pool = partial(ProcessPoolExecutor, count, spawn, _start, (niceness,))
    pool, renewing = new_pool(), threading.Lock()

    def run(read: Unread) -> Outcome:
        nonlocal pool
        for _ in range(_TRIES):
            tried = pool
            with suppress(BrokenExecutor):
                return tried.submit(task, read).result()
            with renewing:
                if pool is tried:
                    pool = new_pool()
        return Failure(read.place, "The process that judged it was killed each time.")

    try:
        yield from map_ahead(run, records, 2 * count)
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def _start(niceness: int) -> None:
    # A record is thousands of objects, which would each time set off many collections.
    gc.freeze()
    gc.set_threshold(50_000)
    os.nice(niceness)
    # A process ends when the command says so, or has gone.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
