# SPDX-License-Identifier: Apache-2.0
"""Runs the programs that a build needs."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from .project import BuildError

_NINJA_STEP = re.compile(rb"\[([1-9]\d*)/(\d+)\] (?:Building|Linking)")
_TAIL_LINES = 40
_GIT_ENVIRONMENT = {
    # A user's settings (diff.noprefix, autocrlf, signing) would change the patches.
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_AUTHOR_NAME": "patches",
    "GIT_AUTHOR_EMAIL": "",
    "GIT_COMMITTER_NAME": "patches",
    "GIT_COMMITTER_EMAIL": "",
    "GIT_EDITOR": "true",
}


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def find_program(name: str) -> str | None:
    """Looks on PATH, then in this Python's environment, which may not be active."""
    return shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))


def run(
    program: str,
    *args: str | Path,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    quiet: bool = False,
) -> str:
    """Runs a program. If quiet, its output is returned, and shown only on failure."""
    command = _command(program, *args)
    result = subprocess.run(
        command, cwd=cwd, env={**os.environ, **(env or {})}, capture_output=quiet
    )
    if result.returncode:
        output = (result.stdout + result.stderr).decode() if quiet else ""
        raise BuildError(f"{shlex.join(command)} failed.\n{output}".strip())
    return result.stdout.decode() if quiet else ""


def run_logged(
    program: str,
    *args: str | Path,
    log: Path,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> None:
    """Runs a program with its output in `log`, and shows only Ninja's progress."""
    command = _command(program, *args)
    log.parent.mkdir(parents=True, exist_ok=True)
    with (
        log.open("wb", buffering=0) as file,
        subprocess.Popen(
            command,
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process,
    ):
        for line in process.stdout or ():
            file.write(line)
            if step := _NINJA_STEP.match(line):
                done, total = map(int, step.groups())
                end = "\r" if sys.stderr.isatty() and done < total else "\n"
                print(f"    {done} of {total}", end=end, file=sys.stderr, flush=True)
    if process.returncode:
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-_TAIL_LINES:])
        raise BuildError(f"{shlex.join(command)} failed.\n{tail}\nThe whole log: {log}")


def _command(program: str, *args: str | Path) -> list[str]:
    path = find_program(program)
    if path is None:
        raise BuildError(f"{program} is not installed.")
    return [path, *map(str, args)]


def git(
    directory: Path, *args: str, stdin: bytes = b"", index: Path | None = None
) -> str:
    """Runs git on `directory` alone, never on a repository that encloses it."""
    env = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")}
    env |= _GIT_ENVIRONMENT
    env["GIT_CEILING_DIRECTORIES"] = str(directory.resolve().parent)
    if index:
        env["GIT_INDEX_FILE"] = str(index)
    result = subprocess.run(
        ["git", *args], cwd=directory, env=env, input=stdin, capture_output=True
    )
    if result.returncode:
        raise BuildError((result.stdout + result.stderr).decode().strip())
    return result.stdout.decode()
