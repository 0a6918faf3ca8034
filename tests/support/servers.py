# SPDX-License-Identifier: Apache-2.0
"""A real `vllm serve` on loopback, for the tests and the benchmarks."""

import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil
import requests
import torch

from examples import local_servers
from examples.local_servers import API_KEY as API_KEY
from examples.local_servers import DEFAULT_ARGS as DEFAULT_ARGS
from examples.local_servers import LARGER_MODEL as LARGER_MODEL
from examples.local_servers import LOCAL_ENV as LOCAL_ENV
from examples.local_servers import NO_FLAG as NO_FLAG
from examples.local_servers import SMALL_MODEL as SMALL_MODEL
from vllm_verify.wire.routes import Route

GPT2 = "openai-community/gpt2"
# For GPT-2, which has no chat template.
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
CHAT = "/v1/chat/completions"
VALIDATE = f"{CHAT}/validate"

# Without a GPU, Triton's interpreter runs the GPU runner.
GPU_RUNNER = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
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
def serve(*args: str, **options: Any) -> Iterator[Server]:
    with local_servers.serve(*args, **options) as started:
        yield Server(*started)


@contextmanager
def running(
    command: Sequence[str], env: Mapping[str, str], health: str
) -> Iterator[Server]:
    with local_servers.running(command, env, health) as started:
        yield Server(*started)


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


def _checked(reply: requests.Response) -> requests.Response:
    if not reply.ok:
        raise requests.HTTPError(f"{reply.status_code}: {reply.text}", response=reply)
    return reply
