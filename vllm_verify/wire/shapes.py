# SPDX-License-Identifier: Apache-2.0
"""Reads the members of an untrusted object, or raises CheckFailed."""

from collections.abc import Iterable
from typing import Any, TypeVar

from vllm_verify.verdicts import CheckFailed, Reason
from vllm_verify.wire.request import as_integer

T = TypeVar("T")

Json = dict[str, Any]


def member(parent: Json, name: str, kind: type[T]) -> T:
    """Absent and null give the empty value."""
    value = parent.get(name)
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise malformed(f"`{name}` has the wrong type.")
    return value


def members(objects: Iterable[Json], name: str, kind: type[T]) -> list[T]:
    """The `member` of each."""
    values: list[Any] = [item.get(name) for item in objects]
    if set(map(type, values)) <= {kind}:
        return values
    return [member({name: value}, name, kind) for value in values]


def column(objects: Iterable[Json], name: str) -> list[Any]:
    """A stream has a chunk for each token, so it is read a field at a time."""
    return [value for item in objects if (value := item.get(name)) is not None]


def typed_column(objects: Iterable[Json], name: str, kind: type[T]) -> list[T]:
    values = column(objects, name)
    if set(map(type, values)) - {kind}:
        raise malformed(f"`{name}` has the wrong type.")
    return values


def read_count(parent: Json, name: str) -> int:
    count = as_integer(parent.get(name))
    if count is None or not 0 <= count < 2**53:
        raise malformed(f"`{name}` is not a count.")
    return count


def check_object(value: Any, name: str) -> None:
    if not isinstance(value, dict):
        raise malformed(f"{name} is not an object.")


def malformed(detail: str) -> CheckFailed:
    return CheckFailed(Reason.MALFORMED_RESPONSE, detail)
