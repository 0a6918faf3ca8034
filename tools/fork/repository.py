# SPDX-License-Identifier: Apache-2.0
"""Turns releases and patches into git commits, and commits back into patches.

Nothing here touches checked-out files, so a failure leaves them as they were.
"""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from .project import BuildError
from .release import SourceFile
from .series import Patch
from .shell import git

VERSION_FILE = "vllm/_version.py"
# These give upstream's version, and vLLM picks its platform by ours.
_LEFT_OUT = (VERSION_FILE, "vllm.egg-info/")


class Repository:
    def __init__(self, path: Path) -> None:
        self.path = path

    def git(self, *args: str, stdin: bytes = b"") -> str:
        return git(self.path, *args, stdin=stdin).rstrip("\n")

    def init(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.git("init", "--initial-branch=patched")

    def resolve(self, revision: str) -> str | None:
        try:
            return self.git("rev-parse", "--verify", "--quiet", revision)
        except BuildError:
            return None

    def paths(self, revision: str) -> list[str]:
        return self._list_paths("ls-tree", revision)

    def commit_files(self, files: Iterable[SourceFile], message: str) -> str:
        """A commit without parents that holds `files`."""

        def data(content: bytes) -> bytes:
            return b"data %d\n%b\n" % (len(content), content)

        stream = [b"commit refs/imported\ncommitter upstream <> 0 +0000\n"]
        stream.append(data(message.encode()))
        for file in files:
            if not file.path.startswith(_LEFT_OUT):
                mode = "755" if file.executable else "644"
                stream += f"M {mode} inline {file.path}\n".encode(), data(file.content)
        fast_import = ("-c", "core.compression=1", "fast-import", "--force", "--quiet")
        self.git(*fast_import, stdin=b"".join(stream))
        return self.git("rev-parse", "refs/imported")

    def commit_patch(self, patch: Patch, parent: str) -> str:
        with tempfile.TemporaryDirectory() as scratch:
            index = Path(scratch) / "index"
            git(self.path, "read-tree", parent, index=index)
            try:
                diff = patch.diff().encode()
                git(self.path, "apply", "--cached", stdin=diff, index=index)
            except BuildError as error:
                raise BuildError(f"{patch.filename} does not apply:\n{error}") from None
            tree = git(self.path, "write-tree", index=index).strip()
        message = f"{patch.message}\n".encode()
        return self.git("commit-tree", tree, "-p", parent, stdin=message)

    def patches(self, revisions: str) -> list[Patch]:
        commits = self.git("rev-list", "--reverse", revisions).split()
        return [self._patch(commit) for commit in commits]

    def _list_paths(self, command: str, *revisions: str) -> list[str]:
        return self.git(command, "-r", "-z", "--name-only", *revisions).split("\0")[:-1]

    def _patch(self, commit: str) -> Patch:
        paths = self._list_paths("diff-tree", f"{commit}^", commit)
        return Patch(
            self.git("log", "-1", "--format=%B", commit).strip(),
            {path: self._diff(commit, path) for path in paths},
        )

    def _diff(self, commit: str, path: str) -> str:
        """The diff with the least context that leaves each hunk one place to go."""
        old = f"{commit}^:{path}"
        before = git(self.path, "cat-file", "blob", old) if self.resolve(old) else ""
        context = 0
        while True:
            context += 1
            options = ("diff-tree", "--histogram", f"--unified={context}")
            diff = git(self.path, *options, f"{commit}^", commit, "--", path)
            if all(f"\n{before}".count(f"\n{old}") <= 1 for old in _old_texts(diff)):
                return re.sub(r"^index .*\n", "", diff, count=1, flags=re.MULTILINE)


def _old_texts(diff: str) -> list[str]:
    """For each hunk, the lines that it expects to find."""
    _, *hunks = re.split(r"^@@.*\n", diff, flags=re.MULTILINE)
    return ["".join(re.findall(r"^[ -](.*\n)", h, flags=re.MULTILINE)) for h in hunks]
