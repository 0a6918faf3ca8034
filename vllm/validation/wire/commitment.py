# SPDX-License-Identifier: Apache-2.0
"""The request as the executor understood it: the `request.*` keys of `setup`.

The digest covers `setup`, so a signature covers these. What Stage 1 reads is written
as a decimal, and every other part as a hash.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from vllm_verify.wire.request import SAMPLING_FIELDS, as_integer, clamped

_PREFIX = "request."
# An executor gains nothing from a collision, so a short hash is enough.
_HASH_DIGITS = 16


def commit(
    seed: int, max_tokens: int | None, parts: Mapping[str, Any], n: int = 1
) -> dict[str, str]:
    """`parts` are the other fields that the request sets, and that shape the answer."""
    values = {"seed": str(seed)}
    if max_tokens is not None:
        values["max_tokens"] = str(max_tokens)
    if n != 1:
        values["n"] = str(n)
    for name, value in parts.items():
        is_number = name in SAMPLING_FIELDS
        values[name] = repr(clamped(name, value)) if is_number else short_hash(value)
    return {_PREFIX + name: value for name, value in values.items()}


def committed(setup: Mapping[str, str]) -> dict[str, str] | None:
    """By the parts' own names. None for an artifact that commits to no request."""
    if _PREFIX + "seed" not in setup:
        return None
    return {
        name.removeprefix(_PREFIX): value
        for name, value in setup.items()
        if name.startswith(_PREFIX)
    }


def short_hash(value: Any, sort_keys: bool = True) -> str:
    """Of a JSON value, however its numbers were written."""
    text = json.dumps(_with_plain_numbers(value), sort_keys=sort_keys)
    return hashlib.sha256(text.encode()).hexdigest()[:_HASH_DIGITS]


def _with_plain_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_plain_numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_plain_numbers, value))
    return value if (integer := as_integer(value)) is None else integer
