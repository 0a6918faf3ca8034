# SPDX-License-Identifier: Apache-2.0
"""One encoding of a JSON value, whatever order and spelling it was stored in."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_SHORT_LENGTHS = [f"\0\0\0{length:c}" for length in range(128)]


def hash_value(value: Any) -> str:
    return hashlib.sha256(length_prefixed(list(_strings(value)))).hexdigest()


def length_prefixed(strings: Sequence[str]) -> bytes:
    # Most are short and in ASCII, and can be encoded in one go.
    try:
        lengths = [_SHORT_LENGTHS[len(text)] for text in strings]
        return "".join(interleaved(lengths, strings)).encode("ascii")
    except (IndexError, UnicodeEncodeError):
        encoded = (text.encode(errors="surrogatepass") for text in strings)
        return b"".join(len(data).to_bytes(4, "big") + data for data in encoded)


def interleaved(first: Sequence[str], second: Sequence[str]) -> list[str]:
    both = [""] * (2 * len(first))
    both[::2], both[1::2] = first, second
    return both


def binary64_hex(numbers: Sequence[float]) -> list[str]:
    values = np.array(numbers, float) + 0.0  # The sum turns -0 into 0.
    return values.astype(">f8").tobytes().hex(" ", 8).split()


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        names = sorted(name for name in value if value[name] is not None)
        yield from ("object", str(len(names)))
        for name in names:
            yield name
            yield from _strings(value[name])
    elif isinstance(value, list):
        yield from ("array", str(len(value)))
        if set(map(type, value)) == {int}:  # A prompt's tokens are many.
            yield from interleaved(["number"] * len(value), binary64_hex(value))
        else:
            for item in value:
                yield from _strings(item)
    elif isinstance(value, str):
        yield from ("string", value)
    elif value is None or isinstance(value, bool):
        yield {None: "null", True: "true", False: "false"}[value]
    else:
        yield from ("number", *binary64_hex([value]))
