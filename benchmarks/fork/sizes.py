# SPDX-License-Identifier: Apache-2.0
"""An artifact's size as compact JSON, header included."""

import gzip
import json
import random

from benchmarks.fork.serving import label
from benchmarks.tables import print_table
from tests.support.servers import Server, serve
from tests.support.traffic import COMMON_SAMPLING, Json, chat_request

_ANSWERS_A_ROUND = 3


def row(server: Server, sampling: Json, answers: int) -> tuple[object, ...]:
    rng = random.Random(0)
    batch = [chat_request(rng, **sampling, max_tokens=64) for _ in range(answers)]
    artifacts = [r["choices"][0]["artifact"] for r in server.chat_all(batch)]
    count = sum(len(artifact["positions"]) for artifact in artifacts)
    entries = sum(len(p["logprobs"]) for a in artifacts for p in a["positions"])
    texts = [json.dumps(a, separators=(",", ":")).encode() for a in artifacts]
    sizes = (
        sum(map(len, form)) // count for form in (texts, map(gzip.compress, texts))
    )
    return label(sampling), artifacts[0]["contract_version"], entries // count, *sizes


def run(rounds: int) -> None:
    with serve() as server:
        print_table(
            ("request", "contract", "mean entries", "bytes a token", "gzipped"),
            (row(server, each, rounds * _ANSWERS_A_ROUND) for each in COMMON_SAMPLING),
        )
