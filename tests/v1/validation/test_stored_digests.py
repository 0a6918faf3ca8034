# SPDX-License-Identifier: Apache-2.0
"""Real answers with the digests that they had, which users may have signed."""

import json

import pytest

from tests.v1.validation.cli_runner import FIXTURES

RECORDS = list(map(json.loads, (FIXTURES / "digests.jsonl").read_text().splitlines()))


@pytest.mark.parametrize(
    "record", RECORDS, ids=["choices", "completion", "response", "bare"]
)
def test_a_stored_answer_keeps_its_verdict_and_digest(server, record):
    result = server.validate(record["request"], record["response"], draw=record["draw"])
    assert (result["verdict"], result["digest"]) == ("honest", record["digest"])
