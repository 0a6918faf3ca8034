# SPDX-License-Identifier: Apache-2.0
"""Reads pip's configuration by the rules that pip documents.

pip has no public interface for this: `pip config list` does not say which of two
files wins.
"""

import configparser
import os
import sys
from pathlib import Path

from .project import BuildError


def read() -> dict[str, str]:
    """The options that `pip install` would have, by their long names."""
    parser = configparser.RawConfigParser()
    parser.optionxform = _option_name  # type: ignore[method-assign, assignment]
    try:
        parser.read(_files())
    except configparser.Error as error:
        raise BuildError(f"pip's configuration is not valid: {error}") from None
    found = [
        option
        for section in ("global", "install")
        if section in parser
        for option in parser.items(section)
    ]
    found += [
        (_option_name(name.removeprefix("PIP_")), value)
        for name, value in os.environ.items()
        if name.startswith("PIP_")
    ]
    return {name: value for name, value in found if value}


def _option_name(name: str) -> str:
    name = name.lower().replace("_", "-").removeprefix("--")
    return "timeout" if name == "default-timeout" else name


def _files() -> list[Path]:
    """A later file overrides an earlier one."""
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    folders = [*(Path(folder, "pip") for folder in system), Path("/etc")]
    if not (chosen and os.path.exists(chosen)):
        user = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
        folders += [Path.home() / ".pip", Path(user, "pip")]
    files = [folder / "pip.conf" for folder in (*folders, Path(sys.prefix))]
    return [*files, Path(chosen)] if chosen else files
