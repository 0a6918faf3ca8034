# SPDX-License-Identifier: Apache-2.0
"""The patch series: a file per patch, each a commit message followed by a diff."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .cache import digest
from .project import PATCHES, BuildError
from .shell import git


@dataclass(frozen=True)
class Patch:
    message: str
    # Path in upstream's tree -> that file's diff.
    diffs: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> "Patch":
        message, *diffs = re.split(r"^(?=diff --git )", text, flags=re.MULTILINE)
        paths = (diff.partition("\n")[0].rpartition(" b/")[2] for diff in diffs)
        return cls(message.strip(), dict(zip(paths, diffs, strict=True)))

    @property
    def subject(self) -> str:
        return self.message.partition("\n")[0]

    @property
    def filename(self) -> str:
        return "-".join(re.findall(r"[a-z0-9]+", self.subject.lower())) + ".patch"

    @property
    def text(self) -> str:
        return f"{self.message}\n\n{self.diff()}"

    @property
    def added_lines(self) -> int:
        return len(re.findall(r"^\+(?!\+\+ )", self.diff(), flags=re.MULTILINE))

    def diff(self, prefixes: tuple[str, ...] = ("",)) -> str:
        return "".join(
            diff for path, diff in self.diffs.items() if path.startswith(prefixes)
        )

    def check(self) -> None:
        _, *paragraphs = self.message.split("\n\n")
        if len(paragraphs) < 2 or not re.match(r"Drop when:\s+\S", paragraphs[-1]):
            raise BuildError(
                f'The patch "{self.subject}" needs a paragraph that says why it '
                'exists, and a last one that starts with "Drop when:".'
            )
        if not self.diffs:
            raise BuildError(f'The patch "{self.subject}" changes nothing.')


def read(directory: Path = PATCHES) -> list[Patch]:
    listed = (directory / "series").read_text().split()
    present = {path.name for path in directory.glob("*.patch")}
    if unlisted := present.difference(listed):
        raise BuildError(f"Not listed in {directory}/series: {_names(unlisted)}")
    if missing := set(listed) - present:
        raise BuildError(f"Listed in {directory}/series but missing: {_names(missing)}")
    return [Patch.parse((directory / name).read_bytes().decode()) for name in listed]


def write(patches: Sequence[Patch], directory: Path = PATCHES) -> None:
    names = [patch.filename for patch in patches]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise BuildError(f"Two patches would both be named {_names(repeated)}")
    directory.mkdir(exist_ok=True)
    for stale in directory.glob("*.patch"):
        stale.unlink()
    for patch in patches:
        (directory / patch.filename).write_bytes(patch.text.encode())
    (directory / "series").write_text("".join(f"{name}\n" for name in names))


def fingerprint(patches: Sequence[Patch]) -> str:
    return digest(*(patch.text for patch in patches))


def apply(patches: Sequence[Patch], tree: Path, prefixes: tuple[str, ...]) -> None:
    """Patches the files under `prefixes` in a plain directory."""
    for patch in patches:
        if diff := patch.diff(prefixes):
            try:
                git(tree, "apply", stdin=diff.encode())
            except BuildError as error:
                raise BuildError(f"{patch.filename} does not apply:\n{error}") from None


def _names(names: set[str]) -> str:
    return ", ".join(sorted(names))
