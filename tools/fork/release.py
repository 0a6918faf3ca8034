# SPDX-License-Identifier: Apache-2.0
"""An official vLLM release: its sdist and CUDA wheels, fetched by hash."""

import hashlib
import json
import platform
import re
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from . import package_index
from .cache import cached
from .project import REQUIREMENTS, BuildError
from .shell import say

PIN = REQUIREMENTS / "upstream.json"
MACHINE = platform.machine()
WHEEL_MACHINES = ("x86_64", "aarch64")


@dataclass(frozen=True)
class SourceFile:
    path: str
    content: bytes
    executable: bool = False

    @classmethod
    def read(cls, directory: Path, path: str) -> "SourceFile":
        file = directory / path
        return cls(path, file.read_bytes(), bool(file.stat().st_mode & 0o100))

    def write_under(self, directory: Path) -> None:
        target = directory / self.path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(self.content)
        target.chmod(0o755 if self.executable else 0o644)


@dataclass(frozen=True)
class Release:
    version: str
    # File name -> SHA-256. Empty for a release that is only being tried.
    sha256: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\d[\w.]*", self.version):
            raise BuildError(f"{self.version!r} is not a version like 0.36.0.")

    @classmethod
    def pinned(cls) -> "Release":
        return cls(**json.loads(PIN.read_text()))

    def pin(self) -> None:
        PIN.write_text(json.dumps(asdict(self), indent=2) + "\n")

    def with_hashes(self) -> "Release":
        files = [self.sdist(), *map(self.wheel, WHEEL_MACHINES)]
        return Release(self.version, {file.name: _sha256(file) for file in files})

    def sdist(self) -> Path:
        return self._fetch(f"vllm-{self.version}.tar.gz")

    def wheel_name(self, machine: str = MACHINE) -> str:
        if machine not in WHEEL_MACHINES:
            raise BuildError(f"vLLM has no CUDA wheel for {machine}.")
        return f"vllm-{self.version}-cp311-abi3-manylinux_2_28_{machine}.whl"

    def wheel(self, machine: str = MACHINE) -> Path:
        return self._fetch(self.wheel_name(machine))

    def source_files(self, prefixes: tuple[str, ...] = ("",)) -> Iterator[SourceFile]:
        """The sdist's files whose paths start with one of `prefixes`."""
        with tarfile.open(self.sdist()) as archive:
            for member in archive:
                path = member.name.partition("/")[2]
                if member.isdir() or not path.startswith(prefixes):
                    continue
                if file := archive.extractfile(member):
                    yield SourceFile(path, file.read(), bool(member.mode & 0o100))

    def wheel_files(self) -> Iterator[SourceFile]:
        return package_files(self.wheel())

    def _fetch(self, filename: str) -> Path:
        def verify(file: Path) -> None:
            if self.sha256 and (found := _sha256(file)) != self.sha256[filename]:
                raise BuildError(
                    f"{file} has SHA-256 {found}, but {PIN.name} pins "
                    f"{self.sha256[filename]}. Delete {file.parent} to fetch it again."
                )

        def download(directory: Path) -> None:
            say(f"Fetching {filename}")
            package_index.download(filename, directory)
            verify(directory / filename)

        file = cached(filename, download) / filename
        verify(file)
        return file


def package_files(wheel: Path) -> Iterator[SourceFile]:
    """What a wheel holds under vllm/."""
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            if member.filename.startswith("vllm/") and not member.is_dir():
                executable = bool(member.external_attr >> 16 & 0o100)
                yield SourceFile(member.filename, archive.read(member), executable)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
