# SPDX-License-Identifier: Apache-2.0
"""Time and memory of `vllm-audit check` over stored pairs of 500 tokens.

The pairs go through a pipe, so a large run needs no disk. One in twenty is forged.
"""

import argparse
import json
import resource
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import cycle, islice
from typing import IO

import numpy as np
import psutil

from benchmarks.tables import print_table
from tests.support.cheats.noise import RECORDED_NATS
from tests.support.gonka_fleet import Node, made_up_text

LENGTH, DISTINCT, A_DAY = 500, 100, 100_000


def stored_lines() -> list[bytes]:
    rng = np.random.default_rng(0)
    nodes = (Node(RECORDED_NATS, index % 20 > 0) for index in range(DISTINCT))
    pairs = (node.pair(made_up_text(rng, LENGTH), rng) for node in nodes)
    return [json.dumps(pair).encode() for pair in pairs]


def feed(pipe: IO[bytes], lines: list[bytes], count: int) -> None:
    """Each round is another executor's, so that no answer is dropped as a repeat."""
    with pipe:
        for index, line in enumerate(islice(cycle(lines), count)):
            pipe.write(b'{"executor": "%d", %b\n' % (index // DISTINCT, line[1:]))


def measure(lines: list[bytes], count: int, processes: int) -> list[object]:
    command = [sys.executable, "-m", "vllm_audit", "check", "-", "--json"]
    command += ["--sampler", "v1-cuda", "--similarity", "--processes", str(processes)]
    before, start, peak = _children_seconds(), time.monotonic(), 0
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        threading.Thread(target=feed, args=(run.stdin, lines, count)).start()
        for index, line in enumerate(run.stdout):
            last = line
            if index % 50 == 49:
                with suppress(psutil.NoSuchProcess):
                    family = run, *run.children()
                    peak = max(peak, sum(each.memory_info().rss for each in family))
    summary, cpu = json.loads(last), _children_seconds() - before
    if summary["errors"] or summary["stopped"]:
        sys.exit(f"The run failed: {summary}")
    return [
        *(f"{count:,}", summary["fraud"], f"{time.monotonic() - start:.0f}"),
        *(f"{1000 * cpu / count:.1f}", f"{cpu / count * A_DAY / 2 / 60:.0f}"),
        f"{peak / 2**20:.0f}",
    ]


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[400, 2000])
    parser.add_argument("--processes", type=int, default=2)
    args, lines = parser.parse_args(), stored_lines()
    header = ["Pairs", "Fraud", "Seconds", "CPU ms a pair"]
    header += [f"Minutes for {A_DAY:,} on 2 cores", "Peak MiB"]
    print_table(header, (measure(lines, n, args.processes) for n in args.pairs))


if __name__ == "__main__":
    main()
