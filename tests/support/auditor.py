# SPDX-License-Identifier: Apache-2.0
"""A real `vllm-audit` process on loopback, for tests and benchmarks."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil
import requests

T = TypeVar("T")

COMMAND = sys.executable, "-m", "vllm_audit"
# The app's answers and no others, for the tests that count them.
EVERY_ANSWER = "--sample-rate", "1", "--no-spot-checks"


def eventually(condition: Callable[[], T], seconds: float = 120) -> T:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("The condition never held.")
        time.sleep(0.05)
    return value


class Auditor:
    def __init__(
        self,
        folder: Path,
        *args: str,
        env: Mapping[str, str] = {},
        command: Sequence[Any] = COMMAND,
    ) -> None:
        self._serves = args[0] in ("serve", "validator")
        self._command = [*command, *args, *(("--port", "0") if self._serves else ())]
        self._folder, self._env = folder, {**os.environ, **env}
        key = env.get("VLLM_AUDIT_KEY")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(
            self._command,
            cwd=self._folder,
            env=self._env,
            stdout=subprocess.PIPE,
            text=True,
        )
        if self._serves:
            lines = self.process.stdout or ()
            page = next((line for line in lines if line.startswith("The ")), None)
            assert page, "vllm-audit did not start."
            self.url = page.split()[-1].rstrip("/")

    def processes(self) -> list[psutil.Process]:
        """The gateway first, and then the process that judges."""
        first = psutil.Process(self.process.pid)
        return [first, *first.children(recursive=True)]

    def cpu_seconds(self) -> float:
        return sum(sum(each.cpu_times()[:4]) for each in self.processes())

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.communicate()

    def get(self, path: str) -> requests.Response:
        return requests.get(self.url + path, headers=self.headers, timeout=60)

    def provider(self, name: str) -> dict[str, Any]:
        listed = self.get("/api/providers").json()["providers"]
        return next(provider for provider in listed if provider["name"] == name)

    def checked(self, name: str, count: int) -> dict[str, Any]:
        """The provider, once it has this many verdicts."""

        def when_done() -> dict[str, Any]:
            found = self.provider(name)
            done = found["honest"] + found["fraud"] + found["inconclusive"]
            return found if done >= count else {}

        return eventually(when_done)
