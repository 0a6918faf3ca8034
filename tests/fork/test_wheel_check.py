# SPDX-License-Identifier: Apache-2.0
"""The CUDA wheel's check fails for each way in which a wheel can be wrong."""

import pytest

from tools.fork import wheel_check
from tools.fork.project import BuildError
from tools.fork.release import SourceFile
from tools.fork.series import Patch

PATCH = Patch.parse(
    "Seam\n\ndiff --git a/vllm/a.py b/vllm/a.py\n--- a/vllm/a.py\n+++ b/vllm/a.py\n"
    "@@ -1 +1 @@\n-old\n+new\n"
)
OFFICIAL = {"vllm/a.py": b"old\n", "vllm/_C.so": b"\x7fELF upstream"}
BUILT = OFFICIAL | {
    "vllm/a.py": b"new\n",
    "vllm/ours.py": b"ours",
    "vllm/_draw.so": b"\x7fELF .nv_fatbin",
}


@pytest.fixture
def check(tmp_path):
    (tmp_path / "ours.py").write_bytes(b"ours")

    def files(contents):
        return [SourceFile(path, data) for path, data in contents.items() if data]

    return lambda built: wheel_check.check(
        files(built), files(OFFICIAL), [PATCH], {"vllm/ours.py": tmp_path / "ours.py"}
    )


def test_a_good_wheel_passes(check):
    assert "With CUDA: vllm/_draw.so" in check(BUILT)


@pytest.mark.parametrize(
    ("path", "content", "problem"),
    [
        ("vllm/_C.so", b"\x7fELF rebuilt", "_C.so .* not upstream's file"),
        ("vllm/_C.so", None, "_C.so is missing"),
        ("vllm/a.py", b"old\n", "a.py .* not the patched file"),
        ("vllm/ours.py", b"stale", "ours.py .* not the checkout's file"),
        ("vllm/ours.py", None, "ours.py is missing"),
        ("vllm/stray.py", b"stray", "stray.py is unexpected"),
        ("vllm/_draw.so", b"\x7fELF for the CPU", "holds CUDA code"),
    ],
)
def test_a_wrong_wheel_fails(check, path, content, problem):
    with pytest.raises(BuildError, match=problem):
        check(BUILT | {path: content})
