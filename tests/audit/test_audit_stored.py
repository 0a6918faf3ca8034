# SPDX-License-Identifier: Apache-2.0
"""A real database of each revision opens whole."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.audit.asking import post

DUMPS = sorted(Path(__file__).with_name("fixtures").glob("revision-*.sql"))


@pytest.mark.parametrize("dump", DUMPS, ids=lambda path: path.stem)
def test_a_stored_database_goes_on(watch, tmp_path, dump):
    with closing(sqlite3.connect(tmp_path / "vllm-audit.db")) as database:
        database.executescript(dump.read_text())
    (tmp_path / "a.toml").write_text("keep_honest_hours = 1e6")
    auditor = watch("--config", "a.toml")
    found = auditor.provider("acme")
    assert (found["state"], found["honest"], found["tokens_checked"]) == ("ok", 1, 3)
    listing = auditor.get("/answers?provider=acme&verdict=honest").text
    (answer,) = re.findall(r"/answers/\w+", listing)
    assert auditor.get(f"{answer}.json").json()["request"]["max_tokens"] == 3

    post(auditor)
    assert auditor.checked("acme", 2)["honest"] == 2
