# SPDX-License-Identifier: Apache-2.0
"""What the auditor's routes cost as their input grows, and what an app feels of it."""

import argparse
import asyncio
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

import aiohttp
import requests

from benchmarks.costs import Row
from benchmarks.costs.gateway import PACE_SECONDS, stream, toy_server
from benchmarks.tables import print_table
from tests.support.auditor import EVERY_ANSWER, Auditor, eventually
from tests.support.ledgers import MODELS, Site, id_of
from tests.support.toy_models import ToyEngine
from tests.support.toy_vllm import MODEL
from tests.support.watching import Watched
from vllm_audit.config.settings import Config
from vllm_audit.store import listing, schema
from vllm_audit.store.database import Database
from vllm_verify.wire.shapes import Json

_IDLE_SECONDS, _LEAST_SECONDS, _UNNOTICED_SECONDS = 30, 0.5, 0.1
# Ten times the input may cost this much more.
_LINEAR = 12
_OF_PROVIDERS = {"`/api/providers`": "/api/providers", "The overview": "/"}
_OF_PROVIDERS["The metrics"] = "/metrics"
_OF_ANSWERS = (
    *("/", "/providers/provider-9", "/answers?q=", "/answers?model=other"),
    f"/answers?provider=provider-9&verdict=honest&model={MODELS[1]}",
    *("/answers?until=2001-01-01T00:00", f"/answers/{id_of(500)}"),
    *(f"/answers?q={text}" for text in (id_of(500), "order", "refund")),
    "/answers?q=order&provider=provider-9&verdict=fraud",
)


@contextmanager
def _serving(fill: Callable[[Database], None], *options: str) -> Iterator[Auditor]:
    with tempfile.TemporaryDirectory() as folder:
        with closing(Database(url := f"sqlite:///{folder}/audit.db")) as db:
            fill(db)
        with Auditor(Path(folder), "serve", "--db", url, *options) as auditor:
            yield auditor


def _seconds(auditor: Auditor, path: str) -> float:
    """Of its CPU, for one load."""
    auditor.get(path).raise_for_status()
    before, loads = auditor.cpu_seconds(), 0
    while (spent := auditor.cpu_seconds() - before) < _LEAST_SECONDS:
        auditor.get(path)
        loads += 1
    return spent / loads


def _growth(job: str, few: float, many: float) -> Row:
    measured = f"{many / few:.1f} times ({few * 1e3:.0f} and {many * 1e3:.0f} ms)"
    return Row(job, measured, f"Linear: {_LINEAR} times", many <= _LINEAR * few)


def _providers(url: str, count: int) -> AbstractContextManager[Auditor]:
    """Each is ok on one model, and so is every other's peer."""
    watched, names = Watched(), [f"provider-{number}" for number in range(count)]
    for heat in 0, 0.7:
        watched.send(ToyEngine(logprobs="own"), 12, model=MODEL, temperature=heat)
    row = {"standing": watched.standing.model_dump_json(), "notified": "ok"}

    def fill(db: Database) -> None:
        with db.writing() as tx:
            tx.execute(schema.providers.insert(), [row | {"name": n} for n in names])

    options = (f"--provider={name}={url}/v1" for name in names)
    return _serving(fill, "--reference", url, *options)


def _of_many_providers(url: str) -> Iterator[Row]:
    with _providers(url, 20) as auditor:
        few = [_seconds(auditor, path) for path in _OF_PROVIDERS.values()]
    with _providers(url, 200) as auditor:
        for (job, path), seconds in zip(_OF_PROVIDERS.items(), few, strict=True):
            many = _seconds(auditor, path)
            yield _growth(f"{job}, from 20 to 200 providers", seconds, many)
        before = auditor.cpu_seconds()
        time.sleep(_IDLE_SECONDS)
        share = (auditor.cpu_seconds() - before) / _IDLE_SECONDS
    yield Row("Idle, with 200 providers", f"{share:.1%} of a core", "2%", share <= 0.02)


async def _longest_delays(base: str, work: Callable[[], object]) -> tuple[float, float]:
    """In the streams that run meanwhile: of any token, and of the end, which waits
    until a sampled answer is stored."""
    task, tokens, ends = asyncio.create_task(asyncio.to_thread(work)), [0.0], [0.0]
    async with aiohttp.ClientSession() as http:
        while not task.done():
            *gaps, end = (b - a for a, b in pairwise(await stream(http, base, 25)))
            tokens += gaps
            ends.append(end)
    await task
    return max(tokens) - PACE_SECONDS, max(ends) - PACE_SECONDS


def _of_a_long_answer(url: str, apps_url: str) -> Iterator[Row]:
    options = [f"--provider=long={url}/v1", f"--provider=app={apps_url}/v1"]
    options += "--reference", url, "--reference-budget", "1000000000"
    databases: list[Database] = []
    with _serving(databases.append, *options, *EVERY_ANSWER) as auditor:

        def judged() -> list[str]:
            filters = listing.AnswerFilters("long", "honest")
            return [row.id for row in listing.find(databases[0], filters).rows]

        def ask(tokens: int) -> None:
            messages = [{"role": "user", "content": f"Write {tokens} tokens."}]
            body: Json = {"model": MODEL, "messages": messages, "max_tokens": tokens}
            path = "/long/v1/chat/completions"
            requests.post(auditor.url + path, json=body, timeout=600).raise_for_status()

        def delays(work: Callable[[], object]) -> tuple[float, float]:
            return asyncio.run(_longest_delays(f"{auditor.url}/app/v1", work))

        ask(3_200)
        eventually(judged)
        quiet = delays(partial(time.sleep, 3))
        found = {
            "is relayed and stored": delays(partial(ask, 32_000)),
            "is judged": delays(partial(eventually, lambda: judged()[1:], 600)),
        }
        long, short = (f"/answers/{each}" for each in judged())
        found["has its page loaded"] = delays(lambda: [*map(auditor.get, [long] * 3)])
        eventually(lambda: not auditor.provider("app")["pending"])
        few, many = _seconds(auditor, short), _seconds(auditor, long)
    yield _growth("The page of an answer, from 3,200 to 32,000 tokens", few, many)
    for job, own in found.items():
        token, end = (
            f"{a * 1e3:.0f} ms ({b * 1e3:.0f})" for a, b in zip(own, quiet, strict=True)
        )
        yield Row(
            f"An app's longest delay while that answer {job} (and with no such answer)",
            f"A token {token}, a stream's end {end}",
            f"{_UNNOTICED_SECONDS * 1e3:.0f} ms more",
            max(own) <= max(quiet) + _UNNOTICED_SECONDS,
        )


def rows() -> Iterator[Row]:
    with toy_server() as toy, toy_server() as apps:
        yield from _of_many_providers(toy.url)
        yield from _of_a_long_answer(toy.url, apps.url)


def main() -> None:
    parser = argparse.ArgumentParser(description="Each route, as the verdicts grow.")
    parser.add_argument("--verdicts", type=int, default=1_000_000)
    counts, columns = ((many := parser.parse_args().verdicts) // 10, many), []
    for count in counts:

        def fill(db: Database, count: int = count) -> None:
            Site(Config(), db, "").fill(providers=50, verdicts=count, texts=count // 10)

        with _serving(fill) as auditor:
            columns.append([_seconds(auditor, path) for path in _OF_ANSWERS])
    print_table(
        ("Route", f"From {counts[0]:,} to {many:,} verdicts"),
        (_growth(*row)[:2] for row in zip(_OF_ANSWERS, *columns, strict=True)),
    )


if __name__ == "__main__":
    main()
