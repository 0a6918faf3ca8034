# SPDX-License-Identifier: Apache-2.0
"""One encoding of a JSON value, whatever order and spelling it was stored in."""

import hashlib
import struct
from collections.abc import Iterator
from typing import Any


def hash_value(value: Any) -> str:
    digest = hashlib.sha256()
    for text in _strings(value):
        digest.update(with_length(text))
    return digest.hexdigest()


def with_length(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return len(data).to_bytes(4, "big") + data


def binary64_hex(number: float) -> str:
    return struct.pack(">d", number + 0.0).hex()  # The sum turns -0 into 0.


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        names = sorted(name for name in value if value[name] is not None)
        yield from ("object", str(len(names)))
        for name in names:
            yield name
            yield from _strings(value[name])
    elif isinstance(value, list):
        yield from ("array", str(len(value)))
        for item in value:
            yield from _strings(item)
    elif isinstance(value, str):
        yield from ("string", value)
    elif value is None or isinstance(value, bool):
        yield {None: "null", True: "true", False: "false"}[value]
    else:
        yield from ("number", binary64_hex(value))
