# SPDX-License-Identifier: Apache-2.0
"""The `vllm` distribution for one device: its version, requirements and files."""

import email
import re
import shutil
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from . import cpu_kernels, overlay, own_kernels, series, system
from .project import OWN_PACKAGES, own_requirements, pyproject, read_requirements
from .release import Release, SourceFile
from .repository import VERSION_FILE

PACKAGE = ("vllm/",)


@dataclass(frozen=True)
class Distribution:
    release: Release
    device: str

    @property
    def version(self) -> str:
        # vLLM chooses its CPU platform by finding "cpu" in the version.
        suffix = ".cpu" if self.device == "cpu" else ""
        revision = pyproject()["tool"]["fork"]["revision"]
        return f"{self.release.version}+det.{revision}{suffix}"

    def version_file(self) -> SourceFile:
        parts = [int(p) if p.isdigit() else p for p in re.split(r"[.+]", self.version)]
        text = (
            f"__version__ = version = {self.version!r}\n"
            f"__version_tuple__ = version_tuple = {tuple(parts)!r}\n"
            "__commit_id__ = commit_id = None\n"
        )
        return SourceFile(VERSION_FILE, text.encode())

    def requirements(self) -> dict[str, list[str]]:
        """Extra -> its requirements, with "" for those that are always needed."""
        groups = {"": own_requirements("runtime.in")}
        if self.device == "cpu":
            common = next(self.release.source_files(("requirements/common.txt",)))
            groups[""] += read_requirements(common.content.decode())
            groups[""] += own_requirements("cpu.in")
            return groups
        with zipfile.ZipFile(self.release.wheel()) as wheel:
            info = f"vllm-{self.release.version}.dist-info"
            metadata = email.message_from_bytes(wheel.read(f"{info}/METADATA"))
        groups |= {extra: [] for extra in metadata.get_all("Provides-Extra", [])}
        for line in metadata.get_all("Requires-Dist", []):
            optional = re.fullmatch(r'(.*?)(?:;| and) extra == "(.+)"', line)
            requirement, extra = optional.groups() if optional else (line, "")
            groups[extra].append(requirement)
        return groups

    def build_requirements(self) -> list[str]:
        """torch is large, so a build asks for it only if it has to compile."""
        if self.device == "cuda" or cpu_kernels.is_cached(self.release, series.read()):
            return []
        return [cpu_kernels.torch_requirement()]

    def assemble(self, target: Path) -> None:
        """Writes the whole package to target/vllm, and our own packages beside it."""
        system.require("git")
        patches = series.read()
        shutil.rmtree(target / "vllm", ignore_errors=True)
        if self.device == "cuda":
            upstream = self.release.wheel_files()
        else:
            upstream = self.release.source_files(PACKAGE)
        for file in upstream:
            file.write_under(target)
        series.apply(patches, target, PACKAGE)
        self.version_file().write_under(target)

        added = overlay.own_sources()
        overlay.check_no_shadowing(added, overlay.files_under(target))
        if self.device == "cpu":
            added |= overlay.files_under(cpu_kernels.build(self.release, patches))
        for name, source in added.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target / name)
        unwanted = shutil.ignore_patterns("__pycache__", "pyproject.toml", "dist")
        for package in OWN_PACKAGES:
            shutil.rmtree(target / package.name, ignore_errors=True)
            shutil.copytree(package, target / package.name, ignore=unwanted)
        with tempfile.TemporaryDirectory() as build_dir:
            own_kernels.build(self.device, Path(build_dir), target.resolve())
