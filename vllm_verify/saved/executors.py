# SPDX-License-Identifier: Apache-2.0
"""Says whose answer a record holds."""

import base64
from contextlib import suppress
from typing import Any, NamedTuple

from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.request import as_integer


class Executor(NamedTuple):
    name: str
    """As the record spells it."""
    known_by: str
    """`label`, `public_key` or `file`."""

    @property
    def identity(self) -> tuple[str, str | bytes]:
        """Equal for the records that share a ledger."""
        key = None if self.known_by == "file" else _compressed_key(self.name)
        return self.known_by, key or self.name


def find_executor(label: Any, public_key: str | None, file: str) -> Executor:
    if as_integer(label) is not None:
        label = str(as_integer(label))
    if not isinstance(label, str | None):
        raise BadRequest("`executor` must be a string.")
    if label:
        return Executor(label, "label")
    if public_key:
        return Executor(public_key, "public_key")
    return Executor(file, "file")


def _compressed_key(text: str) -> bytes | None:
    """Takes more spellings than the signature check does, so that none splits the
    count of unverifiable answers either."""
    for decode in (_from_hex, _from_base64):
        with suppress(ValueError):
            point = decode(text.strip())
            if len(point) == 33 and point[0] in (2, 3):
                return point
            if len(point) == 65 and point[0] == 4:  # Of y, only the parity stays.
                return bytes([2 + point[-1] % 2]) + point[1:33]
    return None


def _from_hex(text: str) -> bytes:
    return bytes.fromhex(text.lower().removeprefix("0x"))


def _from_base64(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")  # It takes both alphabets.
