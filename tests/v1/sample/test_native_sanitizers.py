# SPDX-License-Identifier: Apache-2.0
"""The whole CPU library under the address and undefined-behaviour sanitizers."""

import os
import subprocess
import sys
import sysconfig

import pytest

from tests.v1.sample.native_build import COMPILER, CSRC, ROOT, SANITIZERS, compile_cpp

RUN_TESTS_WITH_LIBRARY = """
import importlib.util, sys, pytest
spec = importlib.util.spec_from_file_location("vllm._exact_draw", sys.argv[1])
sys.modules[spec.name] = library = importlib.util.module_from_spec(spec)
spec.loader.exec_module(library)
from vllm.v1.sample.exact_draw import core
assert core is library
sys.exit(pytest.main(sys.argv[2:]))
"""


@pytest.mark.slow
def test_native_tests_pass_under_sanitizers(tmp_path):
    library = compile_cpp(
        tmp_path / "_exact_draw.so",
        *SANITIZERS,
        *("-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"),
        *CSRC.glob("*.cpp"),
    )
    runtimes = [
        subprocess.check_output(
            [COMPILER, f"-print-file-name={name}"], text=True
        ).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    env = {
        **os.environ,
        "LD_PRELOAD": ":".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit
        "PYTHONMALLOC": "malloc",
        "CUDA_VISIBLE_DEVICES": "",
    }
    tests = [
        "sample/test_exact_draw.py",
        "sample/test_deterministic_sample.py",
        "validation/test_packed_positions.py",
    ]
    command = [sys.executable, "-c", RUN_TESTS_WITH_LIBRARY, library, "-qsx"]
    command += ["-m", "not slow", "-k", "not comes_from_decimal"]
    command += [f"tests/v1/{name}" for name in tests]
    assert subprocess.run(command, env=env, cwd=ROOT).returncode == 0
