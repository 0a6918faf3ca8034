# SPDX-License-Identifier: Apache-2.0
"""The commands behind the Makefile."""

import argparse
import inspect
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from . import develop, locks, overlay, series, system, wheel_check
from .distribution import Distribution
from .project import DEVICES, ROOT, BuildError, target_device
from .release import Release, package_files
from .repository import Repository
from .shell import run, say
from .work_tree import WorkTree


def setup() -> None:
    """Set up this environment and the work tree."""
    develop.set_up(Distribution(Release.pinned(), target_device()))


def install_go() -> None:
    """Install Go if it is missing."""
    system.require_go()


def patches() -> None:
    """Rewrite patches/ from the work tree's commits."""
    for patch in WorkTree().export():
        print(f"+{patch.added_lines:<4} {patch.filename}")


def try_upstream(version: str) -> None:
    """Say which patches apply to another release. Changes nothing."""
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        repository = Repository(Path(scratch))
        repository.init()
        head = repository.commit_files(Release(version).source_files(), version)
        for patch in series.read():
            try:
                head = repository.commit_patch(patch, head)
                print(f"{patch.filename} applies")
            except BuildError as error:
                failures += 1
                print(str(error).replace("\n", "\n    "))
        overlay.check_no_shadowing(overlay.own_sources(), repository.paths(head))
    if failures:
        raise BuildError(f"{failures} patch(es) need rebasing for vLLM {version}.")


def move_upstream(version: str) -> None:
    """Rebase the work tree onto another release, and pin that release."""
    release = Release(version).with_hashes()
    is_clean = WorkTree().move_to(release)
    release.pin()
    if not is_clean:
        say("Resolve the conflicts in .upstream and run `git rebase --continue` there.")
    say("Then run `make patches lock test-all`.")


def lock() -> None:
    """Resolve requirements/cpu.txt and cuda.txt again."""
    for device in DEVICES:
        locks.update(Distribution(Release.pinned(), device))


def wheel() -> None:
    """Build a wheel in dist/, and check it if it is for CUDA."""
    distribution = Distribution(Release.pinned(), target_device())
    dist = ROOT / "dist"
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", dist, ROOT)
    if distribution.device == "cuda":
        for path in dist.glob(f"vllm-{distribution.version}-*.whl"):
            check_wheel(str(path))


def check_wheel(path: str) -> None:
    """Compare a CUDA wheel with the official one."""
    if not Path(path).is_file():
        raise BuildError(f"There is no wheel at {path!r}.")
    built, official = package_files(Path(path)), Release.pinned().wheel_files()
    print(wheel_check.check(built, official, series.read(), overlay.own_sources()))


COMMANDS: tuple[Callable[..., None], ...] = (
    setup,
    install_go,
    patches,
    try_upstream,
    move_upstream,
    lock,
    wheel,
    check_wheel,
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.fork", description=__doc__)
    subparsers = parser.add_subparsers(required=True)
    for command in COMMANDS:
        name = command.__name__.replace("_", "-")
        subparser = subparsers.add_parser(name, help=command.__doc__)
        subparser.set_defaults(command=command)
        for parameter in inspect.signature(command).parameters:
            subparser.add_argument(parameter)
    arguments = vars(parser.parse_args())
    try:
        arguments.pop("command")(**arguments)
    except BuildError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
