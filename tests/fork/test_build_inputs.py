# SPDX-License-Identifier: Apache-2.0
"""Fetching, caching, the choice of device, system packages and locks."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tools.fork import cache, package_index, system
from tools.fork.distribution import Distribution
from tools.fork.project import DEVICES, BuildError, own_requirements, target_device
from tools.fork.release import Release


def test_a_release_is_fetched_as_pip_is_configured(published_release, tmp_path):
    paths = [file.path for file in published_release.source_files(("csrc/",))]
    assert paths == ["csrc/kernel.cpp"]
    assert package_index.uv_environment()["UV_FIND_LINKS"] == str(tmp_path / "index")


def test_a_download_with_the_wrong_hash_is_not_kept(published_release):
    with pytest.raises(BuildError, match="pins 0000"):
        Release("1.0", {"vllm-1.0.tar.gz": "0" * 64}).sdist()
    assert not cache.entry("vllm-1.0.tar.gz").exists()


def test_a_damaged_file_in_the_cache_is_refused(make_release):
    release = make_release()
    release.sdist().write_bytes(b"damaged")
    with pytest.raises(BuildError, match="to fetch it again"):
        release.sdist()


@pytest.mark.parametrize("version", ["", "latest", "1/../2"])
def test_a_bad_version_is_named(version):
    with pytest.raises(BuildError, match="is not a version"):
        Release(version)


def test_concurrent_builds_fill_an_entry_once(empty_cache):
    fills = []

    def fill(directory):
        fills.append(directory)
        time.sleep(0.1)
        (directory / "result").write_text("done")

    def build(_):
        return (cache.cached("slow", fill) / "result").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(build, range(4))) == ["done"] * 4
    assert len(fills) == 1


def test_an_interrupted_build_leaves_nothing_to_reuse(empty_cache):
    def interrupted(directory):
        (directory / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.cached("slow", interrupted)
    assert not any(cache.cached("slow", lambda directory: None).iterdir())


@pytest.mark.parametrize(
    ("nvidia_smi", "chosen", "device"),
    [
        ("echo 'GPU 0: H100'", "", "cuda"),
        ("echo 'GPU 0: H100'", "cpu", "cpu"),
        ("echo 'no driver'; exit 9", "", "cpu"),
        ("exit 9", "cuda", "cuda"),
    ],
)
def test_the_device_is_chosen_or_detected(
    tmp_path, monkeypatch, nvidia_smi, chosen, device
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("VLLM_TARGET_DEVICE", chosen)
    assert target_device() == device
    assert ("cpu" in Distribution(Release("1.0"), device).version) == (device == "cpu")


def test_an_unknown_device_is_named(monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "rocm")
    with pytest.raises(BuildError, match="'rocm'; use cpu or cuda"):
        target_device()


def test_without_apt_missing_packages_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match="apt-get install git libnuma-dev$"):
        system.require("git", "libnuma-dev")


def test_as_root_missing_packages_are_installed(tmp_path, monkeypatch):
    apt = tmp_path / "apt-get"
    apt.write_text(f'#!/bin/sh\nfor p; do :; done\n/bin/ln -s "$0" "{tmp_path}/$p"\n')
    apt.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("os.geteuid", lambda: 0)
    system.require("git")
    assert (tmp_path / "git").exists()


@pytest.mark.parametrize("device", DEVICES)
def test_the_locks_satisfy_their_inputs(device):
    pins = dict(pin.split("==") for pin in own_requirements(f"{device}.txt"))
    inputs = ["runtime.in", "dev.in"]
    if device == "cpu":
        inputs += ["cpu.in", "cpu-dev.in"]
    for name in inputs:
        for wanted in map(Requirement, own_requirements(name)):
            pin = pins.get(canonicalize_name(wanted.name))
            assert pin and pin in wanted.specifier, f"run `make lock` for {wanted}"
