# SPDX-License-Identifier: Apache-2.0
"""The files that the fork adds to upstream's package."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from .project import ROOT, BuildError
from .repository import Repository


def files_under(root: Path) -> dict[str, Path]:
    """Installed path -> file, for everything in root/vllm."""
    return {
        path.relative_to(root).as_posix(): path
        for path in sorted((root / "vllm").rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }


def own_sources() -> dict[str, Path]:
    return {
        name: path
        for name, path in files_under(ROOT).items()
        if path.suffix != ".so" and not path.name.startswith(".")
    }


def check_no_shadowing(ours: Iterable[str], upstream: Iterable[str]) -> None:
    """Refuses a path that upstream has, or a module named like its package."""
    files = set(upstream)
    packages = {file.removesuffix("/__init__.py") + ".py" for file in files}
    clashes = [
        name
        for name in ours
        if name in files
        or name in packages
        or any(f"{parent}.py" in files for parent in PurePosixPath(name).parents)
    ]
    if clashes:
        raise BuildError(
            f"These files shadow upstream's: {', '.join(clashes)}. "
            "Rename them, or change upstream's with a patch."
        )


def link_into(tree: Repository, files: Mapping[str, Path]) -> None:
    """Makes `files` the only symlinks in the tree's package, unseen by git."""
    for folder, _, names in os.walk(tree.path / "vllm"):
        for link in (Path(folder, name) for name in names):
            if link.is_symlink():
                wanted = files.get(link.relative_to(tree.path).as_posix())
                if wanted != link.readlink():
                    link.unlink()
    for name, source in files.items():
        link = tree.path / name
        if link.is_symlink():
            continue
        if link.suffix == ".so":
            link.unlink(missing_ok=True)
        elif link.exists():
            raise BuildError(
                f"{link} should be a link to {source}. Keep any edits, then delete it."
            )
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source)
    exclude = tree.path / ".git/info/exclude"
    exclude.parent.mkdir(exist_ok=True)
    exclude.write_text("".join(f"/{name}\n" for name in files))
