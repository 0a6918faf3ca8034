# SPDX-License-Identifier: Apache-2.0
"""Gets each record its verdict, here or from a server, in the order of the input."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from vllm_verify.choices import jobs_of, worst_of
from vllm_verify.cli.exits import CommandError
from vllm_verify.cli.retrying import NoVerdict, Retrying
from vllm_verify.cli.similarity import Similarity, measure_similarity
from vllm_verify.result import ValidationResponse
from vllm_verify.saved.records import Failure, Record
from vllm_verify.verdicts import BadRequest, Draw, Verdict
from vllm_verify.wire.request import Job

T = TypeVar("T")
U = TypeVar("U")
Validate = Callable[[dict[str, Any]], ValidationResponse]


@dataclass(frozen=True)
class Checked:
    record: Record
    result: ValidationResponse
    similarity: Similarity | None = None

    @property
    def is_disputed(self) -> bool:
        """Whether Gonka's similarity would vote the other way."""
        return bool(
            self.similarity and self.similarity.disagrees_with(self.result.verdict)
        )

    @property
    def is_unremarkable(self) -> bool:
        return self.result.verdict is Verdict.HONEST and not self.is_disputed

    def choice(self, index: int | None = None) -> tuple[Job, ValidationResponse]:
        """By default the worst. It raises CheckFailed if the response is unreadable."""
        results = self.result.choices or [self.result]
        index = worst_of(results) if index is None else index
        return jobs_of(self.record.job)[index], results[index]


Outcome = Checked | Failure


def check_on_server(
    records: Iterable[Record | Failure],
    client: Retrying,
    concurrency: int,
    options: dict[str, Any],
    similarity_threshold: float | None = None,
) -> Generator[Outcome, None, None]:
    """`options` are fields of the body that replace each record's own."""

    def check(record: Record | Failure) -> Outcome:
        own = options
        if isinstance(record, Record) and record.job.draw is not Draw.CONTRACT:
            own = options | {"draw": record.job.draw}  # The command may have chosen it.
            own |= {"fallback": Draw.ANY} if record.job.falls_back else {}
        outcome = outcome_of(record, lambda body: client.validate(body | own))
        if similarity_threshold is None or isinstance(outcome, Failure):
            return outcome
        similarity = measure_similarity(outcome.record, client, similarity_threshold)
        return replace(outcome, similarity=similarity)

    with closing(map_ahead(check, records, concurrency)) as outcomes:
        for outcome in outcomes:
            yield outcome
            if isinstance(outcome, Failure) and outcome.stops_run:
                return


def outcome_of(record: Record | Failure, validate: Validate) -> Outcome:
    if isinstance(record, Failure):
        return record
    try:
        return Checked(record, validate(record.body))
    except (BadRequest, NoVerdict) as error:
        return Failure(record.place, str(error), executor=record.executor)
    except CommandError as error:
        return Failure(record.place, str(error), stops_run=True)


def map_ahead(
    function: Callable[[T], U], items: Iterable[T], concurrency: int
) -> Generator[U, None, None]:
    """An ordered, concurrent `map` that reads only a few items ahead.

    ThreadPoolExecutor would read all the items first, and hold up Ctrl-C until its
    requests end. Items are read in a thread too, so that a pipe that has gone quiet
    does not hold back finished results.
    """
    results: queue.Queue[Future[U] | None] = queue.Queue(maxsize=2 * concurrency)
    slots = threading.Semaphore(concurrency)
    stopped = threading.Event()

    def work(item: T, future: Future[U]) -> None:
        try:
            future.set_result(function(item))
        except BaseException as error:
            future.set_exception(error)
        slots.release()

    def feed() -> None:
        try:
            for item in items:
                slots.acquire()
                if stopped.is_set():
                    return
                future: Future[U] = Future()
                threading.Thread(target=work, args=(item, future), daemon=True).start()
                results.put(future)
            results.put(None)
        except BaseException as error:
            future = Future()
            future.set_exception(error)
            results.put(future)

    threading.Thread(target=feed, daemon=True).start()
    try:
        while future := results.get():
            yield future.result()
    finally:
        stopped.set()
        while not results.empty():  # Lets `feed` past its `put`.
            results.get()
