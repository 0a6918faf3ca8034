# SPDX-License-Identifier: Apache-2.0
"""Builds the Go command once for a test session, and calls it."""

import atexit
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

GO_MODULE = Path(__file__).resolve().parents[3] / "go" / "detsample"
EXIT_STATUS = {"honest": 0, "fraud": 1, "inconclusive": 3}


class GoRefusal(ValueError):
    """The command exited 2: what Python calls BadRequest."""


def run_go_tool(*args, **env):
    # `make install-go` may have put it beside this Python.
    go = shutil.which("go") or shutil.which("go", path=Path(sys.executable).parent)
    if go is None:
        pytest.skip("Go is not installed; `make install-go` installs it")
    env = {**os.environ, "CGO_ENABLED": "0", "GOPROXY": "off", **env}
    done = subprocess.run(
        [go, *args], cwd=GO_MODULE, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@functools.cache
def go_binary() -> Path:
    folder = tempfile.mkdtemp(prefix="detsample-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    binary = Path(folder) / "detsample"
    run_go_tool("build", "-buildvcs=false", "-o", binary, "./cmd/detsample")
    return binary


def run_detsample(*args, stdin: bytes = b"") -> subprocess.CompletedProcess:
    return subprocess.run([go_binary(), *args], input=stdin, capture_output=True)


def go_verify(body: bytes) -> dict:
    """The result of `detsample verify`, or GoRefusal with its message."""
    done = run_detsample("verify", "-", stdin=body)
    # A panic exits 2 as well, but does not name the command.
    if done.returncode == 2 and done.stderr.startswith(b"detsample: "):
        raise GoRefusal(done.stderr.decode().removeprefix("detsample: ").strip())
    assert not done.stderr or done.returncode == 0, done.stderr.decode()
    result = json.loads(done.stdout)
    assert done.returncode == EXIT_STATUS[result["verdict"]]
    return result
