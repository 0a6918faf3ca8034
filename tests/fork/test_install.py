# SPDX-License-Identifier: Apache-2.0
"""A user's install, in a new environment outside the checkout, runs the demo."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tools.fork.distribution import Distribution
from tools.fork.project import ROOT, target_device
from tools.fork.release import Release


@pytest.fixture
def venv(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    yield tmp_path / "venv"
    shutil.rmtree(tmp_path / "venv")  # Gigabytes, which pytest would keep.


@pytest.mark.slow
@pytest.mark.parametrize("source", ["git", "wheel"])
def test_an_install_serves_and_validates(source, venv, tmp_path):
    path = os.environ["PATH"].split(os.pathsep)
    path = [str(venv / "bin"), *(p for p in path if p != sysconfig.get_path("scripts"))]
    env = os.environ | {"PATH": os.pathsep.join(path), "VLLM_NO_USAGE_STATS": "1"}
    env.pop("PYTHONPATH", None)

    def run(program, *args):
        command = [venv / "bin" / program, *args]
        result = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    if source == "git":  # Installs the last commit.
        run("pip", "install", "--no-compile", f"git+{ROOT.as_uri()}")
    else:
        run("pip", "wheel", "--no-deps", ROOT)
        run("pip", "install", "--no-compile", *tmp_path.glob("vllm-*.whl"))

    version = Distribution(Release.pinned(), target_device()).version
    loaded = run("python", "-c", "import vllm; print(vllm.__version__, vllm.__file__)")
    assert f"{version} {venv}" in loaded
    output = run("python", ROOT / "examples/demo.py")
    assert "honest" in output and "fraud" in output
