# SPDX-License-Identifier: Apache-2.0
"""How the time and memory of `vllm validate check` grow with its input.

    python -m benchmarks.benchmark_check_scaling

Each run is a fork of a process that has done the imports, so the figures are the
command's own work. Linux only. Exits with 1 if growth is worse than it should be.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
from contextlib import redirect_stdout
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from tests.support.saved_answers import (
    Reply,
    made_up_record,
    made_up_result,
    stand_in_server,
)
from vllm.entrypoints.cli.validate import main as validate

FACTOR = 10
# Room for noise. Quadratic time would give 100, and keeping the records 10 times more.
MAX_TIME_RATIO = 13
MAX_EXTRA_MIB = 5

_FORK = multiprocessing.get_context("fork")


class Cost(NamedTuple):
    cpu_seconds: float
    peak_mib: float


def write_records(path: Path, records: int, positions: int, listed: int) -> None:
    with path.open("w") as file:
        for index in range(records):
            record = made_up_record(f"id-{index}", positions, listed)
            print(json.dumps({"executor": f"node-{index % 5}", **record}), file=file)


def serve(pipe: Connection) -> None:
    with stand_in_server(lambda body, _: Reply(made_up_result(body))) as url:
        pipe.send(url)
        pipe.recv()


def memory_mib(field: str) -> float:
    match = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) / 1024


def run(argv: list[str], pipe: Connection) -> None:
    memory, start = memory_mib("VmRSS"), time.process_time()
    with open(os.devnull, "w") as sink, redirect_stdout(sink):
        status = validate(argv)
    pipe.send((status, Cost(time.process_time() - start, memory_mib("VmHWM") - memory)))


def measure(argv: list[str]) -> Cost:
    ours, theirs = _FORK.Pipe()
    process = _FORK.Process(target=run, args=(argv, theirs))
    process.start()
    theirs.close()
    status, cost = ours.recv()
    process.join()
    if status != 0:
        sys.exit(f"vllm validate {' '.join(argv)} exited with {status}")
    return cost


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=100)
    parser.add_argument("--positions", type=int, default=128)
    parser.add_argument("--listed", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    importlib.import_module("vllm.entrypoints.cli.validate.commands")

    # Few but long answers for the positions, so that fixed costs hide nothing.
    few, long = max(args.records // 25, 1), 25 * args.positions
    sizes = {
        "records": [(args.records * n, args.positions) for n in (1, FACTOR)],
        "positions": [(few, long * n) for n in (1, FACTOR)],
    }
    ours, theirs = _FORK.Pipe()
    _FORK.Process(target=serve, args=(theirs,), daemon=True).start()
    server = ["--url", ours.recv()]

    print("| options | records x positions | CPU s | ratio | peak MiB |")
    print("|---|---|---|---|---|")
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        report = ["--report", f"{folder}/report.html", "--report-limit", "1000000"]
        replay = ["--stages", "replay"]
        modes = {
            "none": replay,
            "--report": replay + report,
            "--url --report": server + report,
        }
        paths = [Path(folder, f"{name}.jsonl") for name in ("small", "large")]
        for grown, shapes in sizes.items():
            for path, shape in zip(paths, shapes, strict=True):
                # In a child, so that the runs inherit no freed memory to reuse.
                writer = _FORK.Process(
                    target=write_records, args=(path, *shape, args.listed)
                )
                writer.start()
                writer.join()
            for mode, options in modes.items():
                rounds = [
                    [measure(["check", str(path), *options]) for path in paths]
                    for _ in range(args.repeats)
                ]
                small, large = map(min, zip(*rounds, strict=True))
                ratio = large.cpu_seconds / small.cpu_seconds
                passed &= ratio <= MAX_TIME_RATIO
                if grown == "records":
                    passed &= large.peak_mib - small.peak_mib <= MAX_EXTRA_MIB
                print(
                    f"| {mode} | {' to '.join(f'{r} x {p}' for r, p in shapes)} "
                    f"| {small.cpu_seconds:.2f} to {large.cpu_seconds:.2f} "
                    f"| {ratio:.1f} | {small.peak_mib:.0f} to {large.peak_mib:.0f} |",
                    flush=True,
                )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
