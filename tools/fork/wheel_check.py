# SPDX-License-Identifier: Apache-2.0
"""Shows that a CUDA wheel is the official one plus our changes, and nothing else."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from . import series
from .distribution import PACKAGE
from .project import BuildError
from .release import SourceFile
from .repository import VERSION_FILE
from .series import Patch

_ELF = b"\x7fELF"
_CUDA_SECTION = b".nv_fatbin"


def check(
    built: Iterable[SourceFile],
    official: Iterable[SourceFile],
    patches: Sequence[Patch],
    own_sources: Mapping[str, Path],
) -> str:
    """Returns a summary, or raises with every difference."""
    found = {file.path: file for file in built if file.path != VERSION_FILE}
    upstream = {file.path: file for file in official if file.path != VERSION_FILE}
    patched = _patched_files(upstream, patches)
    problems = []

    for name, file in (upstream | patched).items():
        if found.pop(name, None) != file:
            origin = "the patched file" if name in patched else "upstream's file"
            problems.append(f"{name} is missing or is not {origin}")
    for name, source in own_sources.items():
        if name not in found or found.pop(name).content != source.read_bytes():
            problems.append(f"{name} is missing or is not the checkout's file")
    problems += [f"{name} is unexpected" for name in found if not name.endswith(".so")]
    kernels = [name for name, file in found.items() if _CUDA_SECTION in file.content]
    if not kernels:
        problems.append("none of the fork's libraries holds CUDA code")
    if problems:
        raise BuildError("\n".join(problems))

    binaries = sum(file.content.startswith(_ELF) for file in upstream.values())
    return (
        f"{len(upstream.keys() - patched.keys())} files are upstream's, byte for "
        f"byte, including its {binaries} binaries.\n"
        f"{len(patched)} files are upstream's with the patches applied.\n"
        f"{len(own_sources)} files are the fork's sources.\n"
        f"The fork's libraries: {', '.join(found)}. With CUDA: {', '.join(kernels)}."
    )


def _patched_files(
    upstream: Mapping[str, SourceFile], patches: Sequence[Patch]
) -> dict[str, SourceFile]:
    names = {n for patch in patches for n in patch.diffs if n.startswith(PACKAGE)}
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch)
        for name in names & upstream.keys():
            upstream[name].write_under(tree)
        series.apply(patches, tree, PACKAGE)
        return {name: SourceFile.read(tree, name) for name in names}
