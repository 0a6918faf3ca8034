# SPDX-License-Identifier: Apache-2.0
"""The rules for patches/ and for the files that we add."""

import pytest

from tools.fork import cpu_kernels, overlay, series
from tools.fork.project import BuildError
from tools.fork.release import Release
from tools.fork.series import Patch
from tools.fork.work_tree import WorkTree

MAX_ADDED_LINES = 300
MESSAGE = "Add a seam\n\nThe fork needs it.\n\nDrop when: upstream has one."


def patch_of(path, added="new"):
    diff = f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n"
    return Patch.parse(f"{MESSAGE}\n\n{diff}@@ -1 +1,2 @@\n old\n+{added}\n")


@pytest.fixture(scope="module")
def tree():
    tree = WorkTree()
    if not tree.path.exists():
        pytest.skip("needs the work tree of `make setup`")
    return tree


def test_every_patch_gives_its_reason_and_changes_upstream(tree):
    patches = series.read()
    assert patches
    head = "upstream"
    for patch in patches:
        patch.check()
        head = tree.commit_patch(patch, head)
    changed = tree.git("diff", "--name-only", "upstream", head).split()
    assert set(changed) == {path for patch in patches for path in patch.diffs}
    assert set(changed) <= set(tree.paths("upstream")), "new files go under vllm/"


def test_the_series_stays_small():
    seams = [patch for patch in series.read() if "VLLM_CPU_LITE" not in patch.message]
    assert len(seams) == len(series.read()) - 1
    assert sum(patch.added_lines for patch in seams) <= MAX_ADDED_LINES


def test_our_files_shadow_none_of_upstreams(tree):
    overlay.check_no_shadowing(overlay.own_sources(), tree.paths("upstream"))


@pytest.mark.parametrize("ours", ["vllm/a.py", "vllm/a/new.py", "vllm/b.py"])
def test_shadowing_is_refused(ours):
    upstream = ["vllm/a.py", "vllm/b/__init__.py"]
    overlay.check_no_shadowing(["vllm/c.py", "vllm/b/new.py"], upstream)
    with pytest.raises(BuildError, match=f"shadow upstream's: {ours}"):
        overlay.check_no_shadowing([ours], upstream)


@pytest.mark.parametrize(
    "message",
    ["Add a seam", "Add a seam\n\nWhy.", "Add a seam\n\nDrop when: never."],
)
def test_a_patch_without_its_reason_is_refused(message):
    with pytest.raises(BuildError, match="says why"):
        Patch(message, patch_of("vllm/a.py").diffs).check()


def test_a_patch_that_changes_nothing_is_refused():
    with pytest.raises(BuildError, match="changes nothing"):
        Patch(MESSAGE, {}).check()


def test_unlisted_and_missing_patches_are_refused(tmp_path):
    series.write([patch_of("vllm/a.py")], tmp_path)
    assert series.read(tmp_path) == [patch_of("vllm/a.py")]
    (tmp_path / "stray.patch").touch()
    with pytest.raises(BuildError, match="Not listed.*stray.patch"):
        series.read(tmp_path)
    (tmp_path / "series").write_text("add-a-seam.patch\nstray.patch\ngone.patch\n")
    with pytest.raises(BuildError, match="missing: gone.patch"):
        series.read(tmp_path)


def test_added_lines_are_counted_without_headers():
    assert patch_of("vllm/a.py", added="one\n+\n+three").added_lines == 3


def test_only_what_is_compiled_invalidates_the_compile(monkeypatch):
    def name(*patches, version="1.0"):
        return cpu_kernels.cache_name(Release(version), patches)

    native = patch_of("csrc/a.cpp")
    original = name(native)
    assert name(native, patch_of("vllm/a.py")) == original
    assert name(Patch("Reworded", native.diffs)) == original
    assert name(patch_of("csrc/a.cpp", added="other")) != original
    assert name(native, patch_of("cmake/a.cmake")) != original
    assert name(native, version="1.1") != original
    monkeypatch.setenv("VLLM_CPU_HEAD_DIMS", "96")
    assert name(native) != original
