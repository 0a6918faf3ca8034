# SPDX-License-Identifier: Apache-2.0
"""A program written against the release c939923 keeps working.

c939923.json describes that commit, and is never edited or made again from a later
one. To make it, c939923 was cloned and built, its tests/ was replaced by that of the
commit that added this file, and this ran in the clone, on the clone's `vllm`:

    python -m tests.release.surface c939923.json

To keep a moved or renamed name, add it to vllm/validation/moved.py.
"""

import importlib
import json
from pathlib import Path

import pytest

from tests.release.compatibility import breaks
from tests.release.python_names import describe_name
from tests.release.surface import SECTIONS
from vllm.validation.moved import MOVED

RELEASED = json.loads(Path(__file__).with_name("c939923.json").read_text())
PYTHON = RELEASED.pop("python")


@pytest.mark.parametrize(
    ("module", "name"),
    [(module, name) for module, names in PYTHON.items() for name in names],
)
def test_a_python_name_is_kept(module, name):
    assert not list(breaks(PYTHON[module][name], describe_name(f"{module}:{name}")))


@pytest.mark.parametrize("section", RELEASED)
def test_an_interface_is_kept(section):
    assert not list(breaks(RELEASED[section], SECTIONS[section]()))


@pytest.mark.parametrize("path", MOVED)
def test_a_moved_module_imports_at_its_old_path(path):
    old, move = vars(importlib.import_module(path)), MOVED[path]
    homes = [vars(importlib.import_module(home)) for home in move.homes]
    names = {name: name for home in homes for name in home if name[0] != "_"}
    assert names
    for old_name, new_name in (names | move.renamed).items():
        assert any(old[old_name] is home.get(new_name, ...) for home in homes)
