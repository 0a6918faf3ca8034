# SPDX-License-Identifier: Apache-2.0
"""Runs `vllm validate` in this process, on files that a test writes."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from tests.support.answers import artifact_of, swap_token
from tests.support.saved_answers import made_up_record
from vllm.entrypoints.cli.validate import main

FIXTURES = Path(__file__).parent / "fixtures"
STAGE_1 = "--stages", "replay"


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def objects(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def summary(self):
        return self.objects[-1]

    @property
    def verdicts(self):
        """(line, verdict or "error") for each record."""
        return [(o["line"], o.get("verdict", "error")) for o in self.objects[:-1]]


def validate(*argv):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main([str(arg) for arg in argv])
    return Run(status, out.getvalue(), err.getvalue())


def check(*argv):
    return validate("check", "--json", *argv, *(() if "--url" in argv else STAGE_1))


def sample(name):
    return json.loads((FIXTURES / f"artifact-{name}.json").read_text())


def tampered(inference_id="bad", position=3):
    record = made_up_record(inference_id)
    swap_token(artifact_of(record["response"])["positions"][position])
    return record


def json_lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def save(folder, *records, name="pairs.jsonl"):
    path = folder / name
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
