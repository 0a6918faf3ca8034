# SPDX-License-Identifier: Apache-2.0
"""Debian's PostgreSQL, in a folder and on a port of its own."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Self

from tools.fork import system


class Postgres:
    def __enter__(self) -> Self:
        system.require("postgresql")
        self._programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
        self._folder = tempfile.mkdtemp(prefix="postgres-")
        self._user = "postgres" if os.geteuid() == 0 else None  # It refuses root.
        if self._user:
            shutil.chown(self._folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.url = f"postgresql://audit@127.0.0.1:{self._port}/postgres"
        self._run(
            "initdb", "--username=audit", "--auth=trust", "--no-sync", "-E", "UTF8"
        )
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self._folder)

    def start(self) -> None:
        options = f"-h 127.0.0.1 -p {self._port} -k {self._folder}"
        self._run("pg_ctl", "start", "-o", options, "-l", f"{self._folder}/log")

    def stop(self) -> None:
        self._run("pg_ctl", "stop", "--mode=immediate")

    def _run(self, program: str, *args: str) -> None:
        subprocess.run(
            [self._programs / program, "-D", self._folder, *args],
            user=self._user,
            cwd=self._folder,
            check=True,
            capture_output=True,
        )
