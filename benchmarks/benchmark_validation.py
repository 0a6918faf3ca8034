# SPDX-License-Identifier: Apache-2.0
"""What an answer costs to carry, and a bad body to refuse."""

import gzip
import json
import random
import time
from collections.abc import Iterator
from threading import Thread

import psutil

from benchmarks.tables import print_table
from tests.support.servers import VALIDATE, Server, serve
from tests.support.traffic import COMMON_SAMPLING, Json, chat_request
from vllm_verify.wire.document import MAX_BODY_BYTES


def size_row(server: Server, sampling: Json) -> tuple[object, ...]:
    rng = random.Random(0)
    batch = [chat_request(rng, **sampling, max_tokens=64) for _ in range(16)]
    artifacts = [r["choices"][0]["artifact"] for r in server.chat_all(batch)]
    count = sum(len(artifact["positions"]) for artifact in artifacts)
    entries = sum(len(p["logprobs"]) for a in artifacts for p in a["positions"])
    texts = [json.dumps(a, separators=(",", ":")).encode() for a in artifacts]
    sizes = (
        sum(map(len, form)) // count for form in (texts, map(gzip.compress, texts))
    )
    return _label(sampling), artifacts[0]["contract_version"], entries // count, *sizes


def refusal_rows(server: Server) -> Iterator[tuple[object, ...]]:
    """With the API process capped at little more than one body."""
    api = server.processes()[0]
    cap = api.memory_info().data + MAX_BODY_BYTES + 2**27
    api.rlimit(psutil.RLIMIT_DATA, (cap, cap))
    size = MAX_BODY_BYTES - 1
    for name, start, filling, end in (
        ("Deep nesting", b"", b"[", b""),
        ("`[[],[],...`", b"[", b"[],", b""),
        ("`[0,0,...`", b"[", b"0,", b""),
        ("One string, then deep nesting", b'["', b"a", b'"' + b"[" * 200),
    ):
        body = (start + filling * (size // len(filling)))[: size - len(end)] + end
        connection = server.start_upload(VALIDATE, size)
        sender = Thread(target=connection.sock.sendall, args=(body,))
        begun = time.perf_counter()
        sender.start()
        status = connection.getresponse().status
        refused = time.perf_counter() - begun
        sender.join()
        sent = time.perf_counter() - begun
        connection.close()
        yield name, status, f"{refused:.2f}", f"{sent:.2f}"


def _label(sampling: Json) -> str:
    return ", ".join(f"{name} {value}" for name, value in sampling.items())


def main() -> None:
    with serve() as server:
        print_table(
            ("request", "contract", "entries", "bytes a token", "gzipped"),
            [size_row(server, sampling) for sampling in COMMON_SAMPLING],
        )
        print_table(
            ("largest body", "status", "refused, s", "uploaded, s"),
            refusal_rows(server),
        )


if __name__ == "__main__":
    main()
