# SPDX-License-Identifier: Apache-2.0
"""A program written against a release keeps working.

Each JSON file here describes the commit that it is named for, and is never edited or
made again from a later one. To make it, that commit was cloned and built, its tests/
was replaced by that of the commit that added the file, and this ran in the clone:

    python -m tests.release.surface COMMIT.json

To keep a moved or renamed name, add it to vllm/validation/moved.py.
"""

import importlib
import json
from pathlib import Path

import pytest

import vllm_audit
from tests.release.compatibility import breaks
from tests.release.python_names import describe_name
from tests.release.surface import SECTIONS
from vllm.validation import moved

RELEASES = {
    path.stem: json.loads(path.read_text())
    for path in sorted(Path(__file__).parent.glob("*.json"))
}


@pytest.mark.parametrize(
    ("release", "module"),
    [
        (release, module)
        for release in RELEASES
        for module in RELEASES[release]["python"]
    ],
)
def test_a_module_and_its_names_are_kept(release, module):
    importlib.import_module(module)
    released = RELEASES[release]["python"][module]
    now = {name: describe_name(f"{module}:{name}") for name in released}
    assert not list(breaks(released, now))


@pytest.mark.parametrize(
    "section",
    sorted({name for each in RELEASES.values() for name in each} - {"python"}),
)
def test_an_interface_is_kept(section):
    released = {name: r[section] for name, r in RELEASES.items() if section in r}
    assert not list(breaks(released, dict.fromkeys(released, SECTIONS[section]())))


MOVED = moved.MOVED | vllm_audit.MOVED


@pytest.mark.parametrize("path", MOVED)
def test_a_moved_module_imports_at_its_old_path(path):
    old, move = vars(importlib.import_module(path)), MOVED[path]
    homes = [vars(importlib.import_module(home)) for home in move.homes]
    names = {name: name for home in homes for name in home if name[0] != "_"}
    assert names or old is homes[0]
    for old_name, new_name in (names | move.renamed).items():
        assert any(old[old_name] is home.get(new_name, ...) for home in homes)
