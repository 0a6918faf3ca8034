# SPDX-License-Identifier: Apache-2.0
"""The auditor's CPU time and memory for an answer, from the gateway to the ledger."""

import json
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
import requests

from benchmarks.costs import Row
from tests.support.auditor import EVERY_ANSWER, Auditor
from tests.support.servers import Json
from tests.support.stand_ins import serving
from tests.support.toy_vllm import MODEL, ToyVllm

_PROMPT_WORDS, _AT_ONCE, _ROUNDS = 50, 20, 5


class Cost(NamedTuple):
    seconds: float
    """Of the auditor's CPU, for each answer."""
    times_loads: float
    """Beside a `json.loads` of all that the provider and the reference sent."""


@dataclass
class Bench:
    server: ToyVllm
    auditor: Auditor
    asked: int = 0

    def cost(self, tokens: int, answers: int, stream: bool = False) -> Cost:
        self.server.sent.clear()
        before = self.auditor.cpu_seconds()
        for _ in range(answers):
            self._ask(tokens, stream)
        self._wait_for_verdicts(self.auditor.processes()[-1])
        seconds = self.auditor.cpu_seconds() - before
        start = time.process_time()
        for document in self.server.sent:
            json.loads(document)
        return Cost(seconds / answers, seconds / (time.process_time() - start))

    @property
    def peak_mib(self) -> float:
        status = Path(f"/proc/{self.auditor.processes()[-1].pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def _ask(self, tokens: int, stream: bool) -> None:
        self.asked += 1
        content = uuid.uuid4().hex[: self.asked % 32] + " w00300" * _PROMPT_WORDS
        messages = [{"role": "user", "content": content}]
        request: Json = {"model": MODEL, "messages": messages}
        request |= {"temperature": 0.7, "max_tokens": tokens, "stream": stream}
        url = f"{self.auditor.url}/acme/v1/chat/completions"
        requests.post(url, json=request, timeout=600).raise_for_status()

    def _wait_for_verdicts(self, process: psutil.Process) -> None:
        """To ask costs the auditor time too, so it is first left to go quiet."""
        while True:
            if process.cpu_percent(0.3) > 5:
                continue
            own = self.auditor.provider("acme")
            if own["fraud"] or own["inconclusive"] > 1 + self.asked / 20:
                raise RuntimeError(f"The toy's answers were not judged honest: {own}")
            if own["honest"] + own["inconclusive"] == self.asked:
                return


@contextmanager
def started() -> Iterator[Bench]:
    with ExitStack() as stack:
        url = stack.enter_context(serving((server := ToyVllm()).app()))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options = "--provider", f"acme={url}/v1", "--reference", url, *EVERY_ANSWER
        bench = Bench(server, stack.enter_context(Auditor(folder, "serve", *options)))
        bench.cost(256, _AT_ONCE)  # It learns the reference's noise and its tokens.
        yield bench


def rows() -> Iterator[Row]:
    with started() as bench:
        for how, stream in ("whole", False), ("streamed", True):
            costs = [bench.cost(256, _AT_ONCE, stream) for _ in range(_ROUNDS)]
            seconds, ratio = map(median, zip(*costs, strict=True))
            yield Row(
                f"One answer of 256 tokens, {how}, from the gateway to the ledger",
                f"{ratio:.1f} times `json.loads` ({seconds * 1e3:.0f} ms)",
                "5 times",
                ratio <= 5,
            )
        short, long = bench.cost(3_200, 10), bench.cost(32_000, 1)
        ratio = long.seconds / short.seconds
        yield Row(
            "Judging an answer of 32,000 tokens",
            f"{ratio:.1f} times one of 3,200 ({long.seconds:.1f} s, "
            f"and at most {bench.peak_mib:.0f} MiB)",
            "Linear: 12 times",
            ratio <= 12,
        )
