# SPDX-License-Identifier: Apache-2.0
"""The auditor's pages with 50 providers, at few verdicts and at many."""

import argparse
import tempfile
import time
from contextlib import ExitStack, suppress

import psutil
import requests

from benchmarks.tables import print_table
from tests.support.ledgers import MODELS, id_of, site
from tests.support.postgres import Postgres

_FEW, _RUNS = 10_000, 5
_DATABASES = "SQLite", "PostgreSQL"
_PATHS = {
    "All providers": "/",
    "One provider": "/providers/provider-9",
    "The latest answers": "/answers?q=",
    "By provider, model and verdict": "/answers?provider=provider-9&verdict=honest&"
    f"model={MODELS[1]}",
    "By a model that has no answers": "/answers?model=other&verdict=honest",
    "By a time that has no answers": "/answers?until=2001-01-01T00:00",
    "One answer": f"/answers/{id_of(500)}",
    "Search for an id": f"/answers?q={id_of(_FEW)}",
    "Search for a common word": "/answers?q=order",
    "The same, in rare answers": "/answers?q=order&provider=provider-9&verdict=fraud",
    "Search for a word that none has": "/answers?q=refund",
}


def seconds(is_sqlite: bool, verdicts: int) -> list[float]:
    with ExitStack() as stack:
        if is_sqlite:
            url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/a.db"
        else:
            url = stack.enter_context(Postgres()).url
        own = stack.enter_context(site(url))
        own.fill(providers=50, verdicts=verdicts, texts=verdicts // 10)

        server = None
        if not is_sqlite:
            with own.db.reading() as tx:
                backend = tx.exec_driver_sql("SELECT pg_backend_pid()").scalar()
            server = psutil.Process(backend).parent()

        def mean(path: str) -> float:
            requests.get(own.url + path, timeout=60).raise_for_status()
            start = cpu_seconds(server)
            for _ in range(_RUNS):
                requests.get(own.url + path, timeout=60)
            return (cpu_seconds(server) - start) / _RUNS

        return list(map(mean, _PATHS.values()))


def cpu_seconds(server: psutil.Process | None) -> float:
    """Of the page, its client and its database. Other work then does not count."""
    total = time.process_time()
    for process in [*server.children(), server] if server else ():
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verdicts", type=int, default=1_000_000)
    parser.add_argument("--db", choices=_DATABASES, help="By default both.")
    many = (args := parser.parse_args()).verdicts
    for name in [args.db] if args.db else _DATABASES:
        columns = (seconds(name == "SQLite", count) for count in (_FEW, many))
        print_table(
            (f"{name}, ms of CPU", f"{_FEW:,} verdicts", f"{many:,}", "Ratio"),
            (
                [page, f"{a * 1e3:.0f}", f"{b * 1e3:.0f}", f"{b / a:.1f}"]
                for page, a, b in zip(_PATHS, *columns, strict=True)
            ),
        )


if __name__ == "__main__":
    main()
