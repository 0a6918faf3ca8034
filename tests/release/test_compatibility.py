# SPDX-License-Identifier: Apache-2.0
"""The comparison with the release passes additions, and nothing else."""

from dataclasses import make_dataclass
from typing import Literal

import pytest

from tests.release.compatibility import breaks
from tests.release.python_names import describe


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, new=0, *, c=2, newer=0: 0, True),
        (lambda a=0, b=1, c=2, **more: 0, True),
        (lambda a, b=1: 0, False),
        (lambda a, new=0, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, new: 0, False),
        (lambda renamed, b=1, *, c=2: 0, False),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (3, False),
    ],
)
def test_functions(now, is_kept):
    released = describe(lambda a, b=1, *, c=2: 0)
    assert any(breaks(released, describe(now))) != is_kept


@pytest.mark.parametrize(
    ("fields", "methods", "is_kept"),
    [
        (["a", "b", ("new", int, 0)], ["run", "stop"], True),
        (["a", "b", "new"], ["run"], False),
        (["b", "a"], ["run"], False),
        (["a"], ["run"], False),
        (["a", "b"], [], False),
    ],
)
def test_classes(fields, methods, is_kept):
    def made(fields, methods):
        namespace = dict.fromkeys(methods, lambda self: 0)
        return describe(make_dataclass("Made", fields, namespace=namespace))

    assert any(breaks(made(["a", "b"], ["run"]), made(fields, methods))) != is_kept


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [(Literal["c", "b", "a"], True), (Literal["a", "b"], False), (list[str], False)],
)
def test_literals(now, is_kept):
    assert any(breaks(describe(Literal["a", "c"]), describe(now))) != is_kept


@pytest.mark.parametrize(
    ("now", "found"),
    [
        ({"a": [{"x": 1, "new": 2}, "new"], "b": 2, "new": 3}, []),
        ({"a": [{"x": 1}]}, ["/b is gone"]),
        ({"a": [{"x": 1}], "b": "2"}, ["/b was 2, and is '2'"]),
        ({"a": [{}], "b": 2}, ["/a was [{'x': 1}], and is [{}]"]),
    ],
)
def test_json(now, found):
    assert list(breaks({"a": [{"x": 1}], "b": 2}, now)) == found
