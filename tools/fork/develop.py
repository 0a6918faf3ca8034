# SPDX-License-Identifier: Apache-2.0
"""`make setup`: makes `import vllm` load the work tree, with our files linked in."""

import shutil
import sys
import sysconfig
from pathlib import Path

from . import cache, cpu_kernels, locks, overlay, own_kernels, series, system
from .distribution import Distribution
from .project import BUILD, OWN_PACKAGES, ROOT, BuildError, pyproject
from .work_tree import WorkTree

SITE_PACKAGES = Path(sysconfig.get_path("purelib"))

_LAUNCHER = """\
#!{python}
import sys
from {module} import {function}

if __name__ == "__main__":
    sys.exit({function}())
"""


def set_up(distribution: Distribution) -> None:
    if sys.prefix == sys.base_prefix:
        raise BuildError("This changes the running environment; use `make setup`.")
    system.require("git")
    locks.install(distribution.device)
    tree = WorkTree()
    tree.follow(distribution.release)

    tracked = set(tree.paths("HEAD"))
    overlay.check_no_shadowing(overlay.own_sources(), tracked)
    scratch = BUILD / f"develop-{distribution.device}"
    distribution.version_file().write_under(scratch)
    own_kernels.build(distribution.device, scratch / "cmake", ROOT)
    files: dict[str, Path] = {}
    for root in (_upstream_binaries(distribution), scratch, ROOT):
        files |= overlay.files_under(root)
    overlay.link_into(tree, {k: v for k, v in files.items() if k not in tracked})
    _register(distribution.version, tree.path / "vllm")


def _upstream_binaries(distribution: Distribution) -> Path:
    release = distribution.release
    if distribution.device == "cpu":
        return cpu_kernels.build(release, series.read())

    def unpack(directory: Path) -> None:
        for file in release.wheel_files():
            file.write_under(directory)

    return cache.cached(f"{release.wheel_name()}.unpacked", unpack)


def _register(version: str, package: Path) -> None:
    """Links the packages: a .pth file would expose upstream's tests/ too."""
    links = {SITE_PACKAGES / folder.name: folder for folder in (package, *OWN_PACKAGES)}
    info = SITE_PACKAGES / f"vllm-{version}.dist-info"
    for link, folder in links.items():
        if not link.is_symlink():
            shutil.rmtree(link, ignore_errors=True)
        if link.resolve() != folder.resolve():
            link.unlink(missing_ok=True)
            link.symlink_to(folder)
    for other in set(SITE_PACKAGES.glob("vllm-*.dist-info")) - {info}:
        shutil.rmtree(other)

    project = pyproject()["project"]
    groups = {"console_scripts": project["scripts"], **project["entry-points"]}
    files = {
        info / "METADATA": f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n",
        info / "entry_points.txt": "".join(
            f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items())
            for group, entries in groups.items()
        ),
    }
    scripts = Path(sysconfig.get_path("scripts"))
    for name, target in project["scripts"].items():
        module, function = target.split(":")
        files[scripts / name] = _LAUNCHER.format(
            python=sys.executable, module=module, function=function
        )
    # With the link listed and not what is behind it, uninstalling spares the tree.
    record = info / "RECORD"
    files[record] = "".join(f"{path},,\n" for path in (*links, record, *files))
    info.mkdir(exist_ok=True)
    for path, text in files.items():
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
    for name in project["scripts"]:
        (scripts / name).chmod(0o755)
