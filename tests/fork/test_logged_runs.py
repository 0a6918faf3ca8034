# SPDX-License-Identifier: Apache-2.0
"""A build shows its progress, and keeps the compiler's output in a log."""

import pytest

from tools.fork.project import BuildError
from tools.fork.shell import run_logged


def test_only_progress_is_shown(tmp_path, capfd):
    script = "echo '[1/2] Building a.o'; echo warning >&2; echo '[2/2] Linking a.so'"
    run_logged("sh", "-c", script, log=tmp_path / "log")
    assert capfd.readouterr() == ("", "    1 of 2\n    2 of 2\n")
    assert "warning" in (tmp_path / "log").read_text()


def test_a_failure_shows_the_end_of_the_log_and_names_it(tmp_path):
    with pytest.raises(BuildError) as raised:
        run_logged("sh", "-c", "seq 1000; exit 1", log=tmp_path / "log")
    lines = str(raised.value).splitlines()
    assert lines[-2:] == ["1000", f"The whole log: {tmp_path}/log"]
    assert "1" not in lines
