# SPDX-License-Identifier: Apache-2.0
"""Builds the fork as the `vllm` distribution. See docs/reference/building.md."""

import sys
from pathlib import Path

import setuptools
from setuptools.command.build_py import build_py
from setuptools.command.editable_wheel import editable_wheel

sys.path.insert(0, str(Path(__file__).parent))

from tools.fork.distribution import Distribution
from tools.fork.project import BUILD, BuildError, target_device
from tools.fork.release import Release


def main() -> None:
    fork = Distribution(Release.pinned(), target_device())

    class Assemble(build_py):
        def run(self) -> None:
            fork.assemble(Path(self.build_lib))

    extras = fork.requirements()
    BUILD.mkdir(exist_ok=True)
    setuptools.setup(
        version=fork.version,
        install_requires=extras.pop(""),
        extras_require=extras,
        setup_requires=fork.build_requirements(),
        packages=["vllm"],
        distclass=BinaryDistribution,
        cmdclass={"build_py": Assemble, "editable_wheel": RefuseEditable},
        options={
            "bdist_wheel": {"py_limited_api": "cp311"},
            # In the checkout's root, it would hide the metadata of the vllm in use.
            "egg_info": {"egg_base": BUILD.name},
        },
    )


class BinaryDistribution(setuptools.Distribution):
    def has_ext_modules(self) -> bool:
        return True


class RefuseEditable(editable_wheel):
    def run(self) -> None:
        raise BuildError("For an editable install, run `make setup`.")


if __name__ == "__main__":
    try:
        main()
    except BuildError as error:
        sys.exit(f"error: {error}")
