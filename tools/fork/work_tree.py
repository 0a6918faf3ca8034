# SPDX-License-Identifier: Apache-2.0
"""Keeps .upstream/ and patches/ in step without losing work on either side.

The tag `upstream` is the pristine release, with one commit per patch above it. The
tag `exported` is where HEAD stood when the two last agreed, and the setting
`fork.series` is the fingerprint that patches/ had then.
"""

from pathlib import Path

from . import series
from .project import PATCHES, WORK_TREE, BuildError
from .release import Release
from .repository import Repository
from .series import Patch
from .shell import say

_SET_ASIDE = """\
To keep both, commit your edits there and set them aside:
    git -C {path} branch mine && git -C {path} reset --hard exported
Then run `make setup`, and cherry-pick from `mine`."""


class WorkTree(Repository):
    def __init__(self, path: Path = WORK_TREE, patch_dir: Path = PATCHES) -> None:
        super().__init__(path)
        self.patch_dir = patch_dir

    def follow(self, release: Release) -> None:
        """Makes the tree `release` plus patches/, if either has changed."""
        patches = series.read(self.patch_dir)
        if not (self.path / ".git").exists():
            if self.path.exists() and any(self.path.iterdir()):
                raise BuildError(f"{self.path} is not a git repository; move it away.")
            self.init()
        same_release = self._holds(release)
        if same_release and self._last_fingerprint() == series.fingerprint(patches):
            return
        if same_release and self.patches("upstream..HEAD") == patches:
            self._mark_exported(patches)
            return
        if self._uncommitted() or self.resolve("HEAD") != self.resolve("exported"):
            raise BuildError(
                f"The patches or the pinned release changed, but {self.path} has "
                f"work that is not in patches/.\n{_SET_ASIDE.format(path=self.path)}"
            )
        say(f"Applying {len(patches)} patch(es) to vLLM {release.version}")
        head = base = "upstream" if same_release else self._import(release)
        for patch in patches:
            head = self.commit_patch(patch, head)
        self.git("reset", "--merge", head, "--")  # --hard overwrites untracked files.
        self.git("tag", "--force", "upstream", base)
        self._mark_exported(patches)

    def export(self) -> list[Patch]:
        """Folds in `fixup!` commits and rewrites patches/."""
        self._require_committed()
        last = self._last_fingerprint()
        if last and last != series.fingerprint(series.read(self.patch_dir)):
            raise BuildError(
                f"patches/ changed since {self.path} last followed it, and this "
                f"would undo that.\n{_SET_ASIDE.format(path=self.path)}"
            )
        try:
            self.git("rebase", "--interactive", "--autosquash", "upstream")
        except BuildError as error:
            if self._is_rebasing():
                self.git("rebase", "--abort")
            raise BuildError(
                f"{error}\nA fixup does not fold in cleanly. Resolve it with "
                f"`git -C {self.path} rebase -i --autosquash upstream`."
            ) from None
        patches = self.patches("upstream..HEAD")
        head = "upstream"
        for patch in patches:
            patch.check()
            head = self.commit_patch(patch, head)  # A binary change fails here.
        series.write(patches, self.patch_dir)
        self._mark_exported(patches)
        return patches

    def move_to(self, release: Release) -> bool:
        """Rebases the commits onto `release`. False if conflicts await the user."""
        self._require_committed()
        old_base = self.git("rev-parse", "upstream")
        self.git("tag", "--force", "upstream", self._import(release))
        try:
            self.git("rebase", "--onto", "upstream", old_base)
        except BuildError:
            if self._is_rebasing():
                return False
            self.git("tag", "--force", "upstream", old_base)
            raise
        return True

    def _import(self, release: Release) -> str:
        return self.commit_files(release.source_files(), f"vLLM {release.version}")

    def _holds(self, release: Release) -> bool:
        if not self.resolve("upstream"):
            return False
        subject = self.git("log", "-1", "--format=%s", "upstream", "--")
        return subject == f"vLLM {release.version}"

    def _is_rebasing(self) -> bool:
        return any((self.path / ".git").glob("rebase-*"))

    def _uncommitted(self) -> str:
        if self._is_rebasing():
            return "(a rebase is in progress)"
        return self.git("status", "--short", "--untracked-files=no")

    def _require_committed(self) -> None:
        if not (self.path / ".git").exists():
            raise BuildError(f"{self.path} does not exist yet; run `make setup`.")
        if edits := self._uncommitted():
            raise BuildError(
                f"{self.path} has uncommitted edits:\n{edits}\nCommit them there, as "
                "a new patch or with `git commit -a --fixup COMMIT`."
            )

    def _last_fingerprint(self) -> str:
        return self.git("config", "--default=", "fork.series")

    def _mark_exported(self, patches: list[Patch]) -> None:
        self.git("tag", "--force", "exported")
        self.git("config", "fork.series", series.fingerprint(patches))
