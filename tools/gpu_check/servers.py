# SPDX-License-Identifier: Apache-2.0
"""`vllm serve` with its own defaults, and none of those that make the tests quick."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from examples.local_servers import API_KEY, LOCAL_ENV, running
from tests.support.servers import Server
from tools.gpu_check.host import ROOT, Host

VALIDATIONS_AT_ONCE = 32
INTERPRETED = {"TRITON_INTERPRET": "1"}
_ENV = LOCAL_ENV | {
    "VLLM_VALIDATION_CONCURRENCY": str(VALIDATIONS_AT_ONCE),
    # For the probe.
    "VLLM_SERVER_DEV_MODE": "1",
    "PYTHONPATH": str(ROOT),
}
_ON_A_CPU = (
    *("--max-model-len", "128", "--max-num-seqs", "8"),
    *("--kv-cache-memory-bytes", "64M", "--async-scheduling"),
)


@contextmanager
def serve(
    host: Host, name: str, model: str, *args: str, env: Mapping[str, str]
) -> Iterator[Server]:
    lacks_bfloat16 = host.is_before_ampere or INTERPRETED.items() <= env.items()
    command = (
        *(sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", model),
        *("--api-key", API_KEY, "--disable-uvicorn-access-log"),
        *("--worker-extension-cls", "tools.gpu_check.probe.Probe"),
        *("--dtype", "float32" if lacks_bfloat16 else "bfloat16"),
        *(("--max-model-len", "2048") if host.cards else _ON_A_CPU),
        *args,
        *host.server_args,
    )
    env = {**_ENV, "TORCHDYNAMO_DISABLE": str(int("--enforce-eager" in command)), **env}
    log = host.logs / f"{name}.log"
    print(f"Starting a server. Log: {log}", flush=True)
    with running(command, env, "/health", log) as started:
        yield Server(*started)


def ask_probe(server: Server, method: str) -> Any:
    """The first worker's answer."""
    reply = server.post("/collective_rpc", {"method": method})
    reply.raise_for_status()
    return reply.json()["results"][0]
