# SPDX-License-Identifier: Apache-2.0
"""vllm-audit in front of a stand-in provider, beside the direct connection."""

import argparse
import asyncio
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles

import aiohttp
import psutil

from benchmarks.tables import print_table
from tests.support.auditor import Auditor
from tests.support.servers import running

_MESSAGES = [{"role": "user", "content": "Tell me about tides. " * 40}]


async def stream(
    http: aiohttp.ClientSession, base: str, pause: float
) -> tuple[float, float]:
    """Seconds to the first token, and to the end."""
    body = {"messages": _MESSAGES, "stream": True, "pause": pause}
    start = time.perf_counter()
    async with http.post(f"{base}/chat/completions", json=body) as reply:
        first = await reply.content.readany()
        reached = time.perf_counter()
        if not (first + await reply.read()).endswith(b"[DONE]\n\n"):
            raise RuntimeError("A stream was cut short.")
    return reached - start, time.perf_counter() - start


async def compare(direct: str, auditor: Auditor, num_requests: int) -> None:
    bases = direct, f"{auditor.url}/acme/v1"
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        alone = [[(await stream(http, b, 0.002))[0] for b in bases] for _ in range(500)]
        crowds = [
            [
                end
                for _, end in await asyncio.gather(
                    *(stream(http, b, 2) for _ in range(500))
                )
            ]
            for b in bases
        ]
        columns = list(zip(*alone, strict=True))
        figures = {
            "First token, median": list(map(median, columns)),
            "First token, 99th percentile": [quantiles(c, n=100)[-1] for c in columns],
            "500 streams of 6 s at once, slowest": list(map(max, crowds)),
        }
        print_table(
            ("ms", "Direct", "Audited", "Ratio"),
            (
                [n, f"{a * 1e3:.2f}", f"{b * 1e3:.2f}", f"{b / a:.2f}"]
                for n, (a, b) in figures.items()
            ),
        )

        async def client(count: int) -> None:
            for _ in range(count):
                await stream(http, bases[1], 0)

        process, rows, first = psutil.Process(auditor.process.pid), [], 0
        for part in range(1, 6):
            await asyncio.gather(*(client(num_requests // 100) for _ in range(20)))
            first = first or process.memory_info().rss
            rss = process.memory_info().rss
            rows.append(
                [f"{part * num_requests // 5:,}", rss // 2**20, f"{rss / first:.2f}"]
            )
        print_table(("Requests", "Resident MiB", "Ratio to the first"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    args = parser.parse_args()
    with ExitStack() as stack:
        command = sys.executable, "-m", "tests.support.stand_ins"
        provider = stack.enter_context(running(command, {}, "/v1/validation/profile"))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options = "--provider", f"acme={provider.url}/v1", "--validator", provider.url
        start, env = time.perf_counter(), {"PYTHONDONTWRITEBYTECODE": ""}
        auditor = stack.enter_context(Auditor(folder, "serve", *options, env=env))
        print(f"Started on a new database in {time.perf_counter() - start:.2f} s.\n")
        asyncio.run(compare(f"{provider.url}/v1", auditor, args.requests))
        print(auditor.provider("acme"), end="\n\n")


if __name__ == "__main__":
    main()
