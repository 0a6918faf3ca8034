# SPDX-License-Identifier: Apache-2.0
"""A tiny upstream, served from a folder that pip is configured to use."""

import hashlib
import io
import os
import tarfile

import pytest

from tools.fork import cache
from tools.fork.release import Release

SOURCES = {
    "vllm/__init__.py": "",
    "vllm/_version.py": "version = 'upstream'\n",
    "vllm/engine.py": "".join(f"line_{n} = {n}\n" for n in range(20)),
    "vllm/twins.py": "def a():\n    x()\n    y()\n\n\ndef b():\n    x()\n    y()\n",
    "csrc/kernel.cpp": "int kernel;\n",
}


def _write_sdist(directory, version, sources):
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"vllm-{version}.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        for name, text in sources.items():
            member = tarfile.TarInfo(f"vllm-{version}/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return Release(version, {path.name: hashlib.sha256(path.read_bytes()).hexdigest()})


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_FORK_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def published_release(tmp_path, monkeypatch, empty_cache):
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    return _write_sdist(tmp_path / "index", "1.0", SOURCES)


@pytest.fixture
def make_release(empty_cache):
    """Makes a release that is already in the cache, which spares a download."""

    def make(version="1.0", changes=None):
        directory = cache.entry(f"vllm-{version}.tar.gz")
        return _write_sdist(directory, version, SOURCES | (changes or {}))

    return make
