# SPDX-License-Identifier: Apache-2.0
"""The guide's curl, its openai client and its command, on a real engine."""

import json
import shlex
import subprocess

from tests.release.user_docs import page
from tests.support.servers import SMALL_MODEL
from tests.v1.validation.cli_runner import validate


def test_an_answer_is_validated_in_each_way(front_ends, tmp_path, monkeypatch, capsys):
    server, step = (
        front_ends("--api-key", ""),
        page("fork").section("3. Validate an answer"),
    )
    address = server.url.removeprefix("http://")
    *shell, command, python = (
        block.replace("localhost:8000", address).replace(SMALL_MODEL, server.model)
        for block in step.blocks("bash") + step.blocks("python")
    )
    monkeypatch.chdir(tmp_path)
    printed = subprocess.check_output(["bash", "-ec", "\n".join(shell)])
    assert json.loads(printed)["verdict"] == "honest"
    assert validate(*shlex.split(command)[2:]).status == 0
    capsys.readouterr()
    exec(python, {})
    assert capsys.readouterr().out == step.blocks("text")[-1]
