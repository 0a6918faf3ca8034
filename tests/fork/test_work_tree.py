# SPDX-License-Identifier: Apache-2.0
"""The work tree and patches/ follow each other, and neither loses work."""

import pytest

from tools.fork import overlay, series
from tools.fork.project import BuildError
from tools.fork.work_tree import WorkTree

REASON = "\n\nThe fork needs it.\n\nDrop when: upstream has it."


def edit(tree, old, new, path="vllm/engine.py"):
    file = tree.path / path
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def commit(tree, subject, old, new, path="vllm/engine.py"):
    edit(tree, old, new, path)
    tree.git("commit", "-am", subject + REASON)


def engine(tree):
    return (tree.path / "vllm/engine.py").read_text()


@pytest.fixture
def release(make_release):
    return make_release()


@pytest.fixture
def tree(tmp_path, release):
    """A tree with one exported patch."""
    tree = WorkTree(tmp_path / "tree", tmp_path / "patches")
    series.write([], tree.patch_dir)
    tree.follow(release)
    commit(tree, "Change five", "line_5 = 5", "line_5 = 'five'")
    tree.export()
    return tree


@pytest.fixture
def colleague(tmp_path, tree, release):
    """A second tree on the same patches/, as after a pull."""
    other = WorkTree(tmp_path / "other", tree.patch_dir)
    other.follow(release)
    return other


def test_a_patch_is_its_message_and_a_minimal_diff(tree):
    assert (tree.patch_dir / "series").read_text() == "change-five.patch\n"
    assert (tree.patch_dir / "change-five.patch").read_text() == (
        f"Change five{REASON}\n\n"
        "diff --git a/vllm/engine.py b/vllm/engine.py\n"
        "--- a/vllm/engine.py\n"
        "+++ b/vllm/engine.py\n"
        "@@ -5,3 +5,3 @@ line_3 = 3\n"
        " line_4 = 4\n"
        "-line_5 = 5\n"
        "+line_5 = 'five'\n"
        " line_6 = 6\n"
    )


def test_context_grows_until_a_hunk_has_one_place(tree):
    old, new = "b():\n    x()\n", "b():\n    x()\n    z()\n"
    commit(tree, "Call z", old, new, "vllm/twins.py")
    assert " def b():\n     x()\n+    z()\n" in tree.export()[-1].text


def test_another_clone_exports_the_same_patches(tree, colleague):
    exported = series.read(tree.patch_dir)
    assert engine(colleague) == engine(tree)
    assert colleague.export() == exported


def test_fixups_are_folded_in(tree):
    commit(tree, "Change ten", "line_10 = 10", "line_10 = 'ten'")
    edit(tree, "'five'", "'FIVE'")
    tree.git("commit", "-a", "--fixup", "HEAD^")
    five, ten = tree.export()
    assert "+line_5 = 'FIVE'" in five.text
    assert (five.message, ten.subject) == (f"Change five{REASON}", "Change ten")


def test_a_fixup_that_conflicts_leaves_the_tree_as_it_was(tree):
    commit(tree, "Change it again", "'five'", "'cinq'")
    edit(tree, "'cinq'", "'cinco'")
    tree.git("commit", "-a", "--fixup", "HEAD^")
    head = tree.resolve("HEAD")
    with pytest.raises(BuildError, match="does not fold in"):
        tree.export()
    assert tree.resolve("HEAD") == head
    assert "'cinco'" in engine(tree)


def test_export_refuses_uncommitted_edits(tree):
    edit(tree, "line_1 = 1", "line_1 = 'mine'")
    with pytest.raises(BuildError, match="uncommitted edits:\n M vllm/engine.py"):
        tree.export()


def test_export_refuses_a_commit_without_its_reason(tree):
    edit(tree, "line_1 = 1", "line_1 = 'mine'")
    tree.git("commit", "-am", "Tinker")
    with pytest.raises(BuildError, match='"Tinker" needs a paragraph'):
        tree.export()
    assert len(series.read(tree.patch_dir)) == 1


def test_a_dropped_commit_loses_its_patch(tree):
    tree.git("reset", "--hard", "upstream")
    tree.export()
    assert [path.name for path in tree.patch_dir.iterdir()] == ["series"]


def test_setup_follows_changed_patches(tree, colleague, release):
    commit(colleague, "Change ten", "line_10 = 10", "line_10 = 'ten'")
    colleague.export()
    (tree.path / "notes.txt").write_text("mine")
    tree.follow(release)
    assert engine(tree) == engine(colleague)
    assert (tree.path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("committed", [False, True])
def test_unexported_work_survives(tree, colleague, release, committed):
    edit(tree, "line_1 = 1\n", "line_1 = 'mine'\n")
    if committed:
        tree.git("commit", "-am", f"Mine{REASON}")
    tree.follow(release)
    assert "'mine'" in engine(tree)

    commit(colleague, "Change ten", "line_10 = 10", "line_10 = 'ten'")
    colleague.export()
    with pytest.raises(BuildError, match="work that is not in patches/"):
        tree.follow(release)
    assert "'mine'" in engine(tree)


def test_when_both_sides_changed_the_advice_keeps_both(tree, colleague, release):
    commit(tree, "Mine", "line_1 = 1\n", "line_1 = 'mine'\n")
    commit(colleague, "Theirs", "line_10 = 10", "line_10 = 'ten'")
    colleague.export()
    with pytest.raises(BuildError, match="would undo that"):
        tree.export()
    tree.git("branch", "mine")
    tree.git("reset", "--hard", "exported")
    tree.follow(release)
    tree.git("cherry-pick", "mine")
    assert [p.subject for p in tree.export()] == ["Change five", "Theirs", "Mine"]


def test_a_patch_that_does_not_apply_changes_nothing(tree, release):
    before = engine(tree)
    patch = tree.patch_dir / "change-five.patch"
    patch.write_text(patch.read_text().replace("-line_5 = 5", "-line_5 = 6"))
    with pytest.raises(BuildError, match="change-five.patch does not apply"):
        tree.follow(release)
    assert engine(tree) == before


def test_a_folder_that_is_not_ours_is_left_alone(tmp_path, tree, release):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/notes.txt").touch()
    with pytest.raises(BuildError, match="not a git repository"):
        WorkTree(tmp_path / "folder", tree.patch_dir).follow(release)


def test_moving_to_a_new_release_and_following_it(tree, colleague, make_release):
    newer = make_release("1.1", {"vllm/engine.py": "import os\n" + _pristine(tree)})
    assert tree.move_to(newer)
    assert "@@ -6,3 +6,3 @@" in tree.export()[0].text
    colleague.follow(newer)
    assert engine(colleague) == engine(tree)
    assert engine(tree).startswith("import os") and "'five'" in engine(tree)


def test_a_conflicting_move_waits_and_can_be_undone(tree, release, make_release):
    before = engine(tree)
    changed = _pristine(tree).replace("line_5 = 5", "line_5 = 55")
    assert not tree.move_to(make_release("1.1", {"vllm/engine.py": changed}))
    with pytest.raises(BuildError, match="rebase is in progress"):
        tree.export()
    tree.git("rebase", "--abort")
    tree.follow(release)
    assert engine(tree) == before
    assert len(tree.export()) == 1


def _pristine(tree):
    return tree.git("show", "upstream:vllm/engine.py") + "\n"


def test_links_follow_our_files_and_git_does_not_see_them(tmp_path, tree):
    source = tmp_path / "ours.py"
    source.write_text("ours")
    overlay.link_into(tree, {"vllm/new/old.py": source})
    overlay.link_into(tree, {"vllm/new/renamed.py": source})
    (link,) = (tree.path / "vllm/new").iterdir()
    assert (link.name, link.read_text()) == ("renamed.py", "ours")
    assert tree.git("status", "--short") == ""

    link.unlink()
    link.write_text("edited by a tool that replaces links")
    with pytest.raises(BuildError, match="should be a link"):
        overlay.link_into(tree, {"vllm/new/renamed.py": source})
    assert link.read_text().startswith("edited")
