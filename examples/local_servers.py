# SPDX-License-Identifier: Apache-2.0
"""Starts servers on loopback, for the demos. The tests start theirs the same way."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import requests
import torch

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
API_KEY = "test-key"
LOCAL_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "VLLM_DETERMINISTIC_SAMPLING": "1",
    "VLLM_VALIDATION_SELF_CHECK": "0",
}
NO_FLAG = {"VLLM_DETERMINISTIC_SAMPLING": "0"}
# A later flag overrides an earlier one, so callers can change any of these.
DEFAULT_ARGS = (
    *("--api-key", API_KEY),
    *("--dtype", "float32", "--enforce-eager", "--max-model-len", "1024"),
    *("--max-num-seqs", "32", "--kv-cache-memory-bytes", "1G"),
    *(("--gpu-memory-utilization", "0.2") if torch.cuda.is_available() else ()),
)
HEADERS = {"Authorization": f"Bearer {API_KEY}"}
_START_SECONDS = 3600


class Started(NamedTuple):
    url: str
    pid: int


def serve(
    *args: str, model: str = SMALL_MODEL, env: Mapping[str, str] | None = None
) -> AbstractContextManager[Started]:
    command = (sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", model)
    return running(
        [*command, *DEFAULT_ARGS, *args], {**LOCAL_ENV, **(env or {})}, "/health"
    )


@contextmanager
def running(
    command: Sequence[str],
    env: Mapping[str, str],
    health: str,
    log_path: Path | None = None,
) -> Iterator[Started]:
    """Any server that takes --host and --port, on a free port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with log_path.open("w+b") if log_path else tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            if not _becomes_ready(f"http://127.0.0.1:{port}{health}", process):
                log.seek(0)
                output = log.read().decode(errors="replace")[-30000:]
                raise RuntimeError(f"The server did not start. Its log ends:\n{output}")
            yield Started(f"http://127.0.0.1:{port}", process.pid)
        finally:
            _stop(process)


def _becomes_ready(url: str, process: subprocess.Popen) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(requests.ConnectionError):
            if requests.get(url, headers=HEADERS, timeout=_START_SECONDS).ok:
                return True
        time.sleep(0.5)
    return False


def _stop(process: subprocess.Popen) -> None:
    if process.poll() is not None:
        return
    root = psutil.Process(process.pid)
    family = [root, *root.children(recursive=True)]
    process.terminate()
    for straggler in psutil.wait_procs(family, timeout=20)[1]:
        with suppress(psutil.NoSuchProcess):
            straggler.kill()
    process.wait()
