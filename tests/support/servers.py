# SPDX-License-Identifier: Apache-2.0
"""A real `vllm serve` on loopback, for the demo, the tests and the benchmarks."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from http.client import HTTPConnection
from pathlib import Path
from typing import IO, Any

import psutil
import requests
import torch

from vllm.validation.wire.routes import Route

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"
# For GPT-2, which has no chat template.
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
API_KEY = "test-key"
CHAT = "/v1/chat/completions"
VALIDATE = f"{CHAT}/validate"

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
# Without a GPU, Triton's interpreter runs the GPU runner.
GPU_RUNNER = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
# A later flag overrides an earlier one, so callers can change any of these.
DEFAULT_ARGS = (
    *("--api-key", API_KEY),
    *("--dtype", "float32", "--enforce-eager", "--max-model-len", "1024"),
    *("--max-num-seqs", "32", "--kv-cache-memory-bytes", "1G"),
    *(("--gpu-memory-utilization", "0.2") if torch.cuda.is_available() else ()),
)
_TIMEOUT_SECONDS = 3600

Json = dict[str, Any]


@dataclass
class Server:
    url: str
    pid: int | None = None
    key: str = API_KEY

    @property
    def headers(self) -> dict[str, str]:
        authorization = f"Bearer {self.key}"
        return {"Authorization": authorization, "Content-Type": "application/json"}

    def send(self, method: str, path: str, **kwargs: Any) -> requests.Response:
        headers = {**self.headers, **kwargs.pop("headers", {})}
        kwargs.setdefault("timeout", _TIMEOUT_SECONDS)
        return requests.request(method, self.url + path, headers=headers, **kwargs)

    def post(self, path: str, body: Any, **kwargs: Any) -> requests.Response:
        return self.send("POST", path, data=json.dumps(body), **kwargs)

    def start_upload(self, path: str, length: int) -> HTTPConnection:
        """Send a POST's headers, and leave its body to the caller."""
        connection = HTTPConnection(self.url.removeprefix("http://"), timeout=60)
        headers = {**self.headers, "Content-Length": str(length)}
        connection.request("POST", path, headers=headers)
        return connection

    def chat(self, request: Json) -> Any:
        """The response, or its list of chunks, from the route that it is for."""
        reply = _checked(self.post(Route.of(request), request))
        if not request.get("stream"):
            return reply.json()
        lines = (line for line in reply.iter_lines() if line.startswith(b"data: {"))
        return [json.loads(line.removeprefix(b"data: ")) for line in lines]

    def validate(self, request: Json, response: Any, **options: Any) -> Json:
        body = {"request": request, "response": response, **options}
        return _checked(self.post(f"{Route.of(request)}/validate", body)).json()

    def chat_all(self, batch: Sequence[Json], at_once: int = 32) -> list[Any]:
        with ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(self.chat, batch))

    def validate_all(
        self, batch: Sequence[Json], responses: Sequence[Any], **options: Any
    ) -> list[Json]:
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(partial(self.validate, **options), batch, responses))

    def metric(self, name: str, **labels: str) -> float:
        """The sum of a Prometheus metric's samples that have these labels."""
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        return sum(
            float(line.rpartition(" ")[2])
            for line in self.send("GET", "/metrics").text.splitlines()
            if line.startswith((name + "{", name + " "))
            and all(label in line for label in wanted)
        )

    @cached_property
    def model(self) -> str:
        return self.send("GET", "/v1/models").json()["data"][0]["id"]

    def processes(self) -> list[psutil.Process]:
        """The API server first, then the engine and its workers."""
        root = psutil.Process(self.pid)
        return [root, *root.children(recursive=True)]


@contextmanager
def serve(
    *args: str, model: str = SMALL_MODEL, env: Mapping[str, str] | None = None
) -> Iterator[Server]:
    command = (sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", model)
    with running(
        [*command, *DEFAULT_ARGS, *args], {**LOCAL_ENV, **(env or {})}, "/health"
    ) as server:
        yield server


@contextmanager
def running(
    command: Sequence[str], env: Mapping[str, str], health: str
) -> Iterator[Server]:
    """Any server that takes --host and --port, on a free port of the loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        server = Server(f"http://127.0.0.1:{port}", process.pid)
        try:
            _wait_until_ready(server, health, process, log)
            yield server
        finally:
            _stop(server, process)


def become_a_server(monkeypatch: Any) -> None:
    """For an engine that starts in this process."""
    for name, value in {**LOCAL_ENV, "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}.items():
        monkeypatch.setenv(name, value)


def save_tokenizer(folder: Path, template: str, renamed: Mapping[str, str]) -> None:
    """SmolLM2's, with some special tokens turned into ordinary ones of other names."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    for path in folder.glob("*.json"):
        text = path.read_text()
        for old, new in renamed.items():
            text = text.replace(f'"{old}"', f'"{new}"')
        content = json.loads(text)
        for token in content.get("added_tokens", ()):
            token["special"] &= token["content"] not in renamed.values()
        for key in ("extra_special_tokens", "added_tokens_decoder"):
            content.pop(key, None)
        path.write_text(json.dumps(content))


def _wait_until_ready(
    server: Server, health: str, process: subprocess.Popen, log: IO[bytes]
) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(requests.ConnectionError):
            if server.send("GET", health).ok:
                return
        time.sleep(0.5)
    log.seek(0)
    output = log.read().decode(errors="replace")
    raise RuntimeError(f"The server did not start. Its log ends:\n{output[-30000:]}")


def _stop(server: Server, process: subprocess.Popen) -> None:
    if process.poll() is not None:
        return
    family = server.processes()
    process.terminate()
    for straggler in psutil.wait_procs(family, timeout=20)[1]:
        with suppress(psutil.NoSuchProcess):
            straggler.kill()
    process.wait()


def _checked(reply: requests.Response) -> requests.Response:
    if not reply.ok:
        raise requests.HTTPError(f"{reply.status_code}: {reply.text}", response=reply)
    return reply
