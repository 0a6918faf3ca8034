# SPDX-License-Identifier: Apache-2.0
"""Real answers with the digests that they had, which users may have signed."""

import hashlib
import json

import pytest

from tests.v1.validation.cli_runner import FIXTURES
from vllm.validation.cases import preimage_of

RECORDS = list(map(json.loads, (FIXTURES / "digests.jsonl").read_text().splitlines()))
NAMES = (
    *("choices", "completion", "response", "bare", "chat", "completion stream"),
    *("response stream", "bare choices", "bare logprobs", "bare completion"),
    "bare response",
)
each_record = pytest.mark.parametrize("record", RECORDS, ids=NAMES)


@each_record
def test_a_digest_needs_no_server(record):
    body = {name: record[name] for name in ("request", "response", "draw")}
    assert hashlib.sha256(preimage_of(body)).hexdigest() == record["digest"]


@each_record
def test_a_stored_answer_keeps_its_verdict_and_digest(server, record):
    result = server.validate(record["request"], record["response"], draw=record["draw"])
    assert (result["verdict"], result["digest"]) == ("honest", record["digest"])
