# SPDX-License-Identifier: Apache-2.0
"""Decodes a validation body, within the limits of docs/reference/contract.md."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import orjson

from vllm_verify.verdicts import BadRequest

MAX_BODY_BYTES = 384 * 2**20
MAX_DEPTH = 128
MAX_VALUES = 2**24
MAX_CONTAINERS = 2**21
MAX_POSITIONS = 2**18

# A longer number reads as NaN, because parsers disagree on very long ones.
MAX_NUMBER_LENGTH = 400
# Every 64-bit seed fits. A longer integer reads as binary64.
_MAX_EXACT_LENGTH = 20

# msgspec holds the GIL for about 10 ms on this much.
_MAX_QUICK_BYTES = 2**21
# Each digit as a zero, and all that may come before a number's digits as a comma.
_SHAPES = bytes.maketrans(b"123456789-:[ \t\r\n", b"0" * 9 + b"," * 7)

_BLOCK_BYTES = 2**17
_ODD_BITS = int.from_bytes(b"\xaa" * (_BLOCK_BYTES // 8 + 1), "little")


Decode = Callable[[bytes], Any]


class OverLimit(BadRequest):
    """The body is larger than any real answer needs."""


class RepeatingObject(dict[str, Any]):
    """An object that has a name twice. The last counts here, but Go merges them."""

    pairs: list[tuple[str, Any]]


def check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise OverLimit(f"The body is over the limit of {limit} {unit}.")


def decode_document(data: bytes) -> Any:
    """Decode UTF-8 JSON, or raise BadRequest. The last of a repeated name counts."""
    if len(data) > MAX_CONTAINERS or data.count(b"[") + data.count(b"{") > MAX_DEPTH:
        BodyMeter().add(data)
    return decode_metered(data)


def decode_metered(data: bytes, read_constant: Callable[[str], Any] = float) -> Any:
    """Decode a body that a BodyMeter has passed."""
    if len(data) <= _MAX_QUICK_BYTES:
        with suppress(msgspec.DecodeError, ValueError, TypeError, RecursionError):
            return _decode_plain(data)
    is_odd = _may_have_long_number(data)
    decoder = json.JSONDecoder(
        parse_float=_read_float if is_odd else float,
        parse_int=_read_integer if is_odd else int,
        parse_constant=read_constant,
        # A call into Python also lets other threads take the GIL.
        object_pairs_hook=_read_object,
    )
    try:
        return decoder.decode(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise BadRequest("The body is not UTF-8.") from None
    except ValueError as error:
        raise BadRequest(f"The body is not valid JSON: {error}.") from None


def _decode_plain(data: bytes) -> Any:
    """Several times as fast. It raises where the hooks below would matter."""
    value = msgspec.json.decode(data)
    again = orjson.dumps(value)  # It refuses an integer of more than 64 bits.
    # A name that was dropped takes its quotes along. Only this escape can add one.
    if _count_quotes(again) != _count_quotes(data) or rb"\u0022" in data:
        raise ValueError("a name may be repeated")
    if _may_have_long_number(data):
        raise ValueError("a number may be too long")
    return value


def _may_have_long_number(data: bytes) -> bool:
    """One of more than MAX_NUMBER_LENGTH has a run of a third as many digits."""
    shapes, digits = data.translate(_SHAPES), b"0" * _MAX_EXACT_LENGTH
    has_long_integer = shapes.startswith(digits) or b"," + digits in shapes
    return has_long_integer or b"0" * (MAX_NUMBER_LENGTH // 3 - 1) in shapes


def _count_quotes(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord('"')))


def _read_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        fields = RepeatingObject(fields)
        fields.pairs = pairs
    return fields


def _read_float(text: str) -> float:
    return float(text) if len(text) <= MAX_NUMBER_LENGTH else math.nan


def _read_integer(text: str) -> float:
    return int(text) if len(text) <= _MAX_EXACT_LENGTH else _read_float(text)


class BodyMeter:
    """Holds a body to the limits as it arrives, in parts cut anywhere.

    It counts before parsing: as objects, `[[],[],...]` takes 25 times its size.
    """

    def __init__(self) -> None:
        self._size = self._commas = self._containers = self._depth = 0
        self._in_string = self._is_unbalanced = False
        self._skip = 0  # 1 if the last part ended in the middle of an escape.

    def add(self, part: bytes) -> None:
        self._size += len(part)
        check_limit(self._size, MAX_BODY_BYTES, "bytes")
        for block, outside in self._blocks(part):
            self._count(block, outside)
        # After the limits, so that the size of a block does not choose the error.
        if self._is_unbalanced:
            raise BadRequest("The body is not valid JSON: a bracket closes twice.")

    def _count(self, block: np.ndarray, outside: np.ndarray) -> None:
        folded = block | np.uint8(0x20)  # [ and ] become { and }
        opens, closes = (folded == ord("{")) & outside, (folded == ord("}")) & outside
        self._commas += int(np.count_nonzero((block == ord(",")) & outside))
        self._containers += int(np.count_nonzero(opens))
        check_limit(self._containers, MAX_CONTAINERS, "arrays and objects")
        check_limit(self._commas + self._containers, MAX_VALUES, "values")

        steps = np.where(opens[opens | closes], 1, -1)
        if steps.size:
            depths = self._depth + np.cumsum(steps)
            check_limit(depths.max(), MAX_DEPTH, "levels of nesting")
            self._is_unbalanced |= depths.min() < 0
            self._depth = depths[-1]

    def _blocks(self, part: bytes) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield runs of bytes, each with a mask of those that are outside strings.

        The work is on one bit for each byte, so no content can make it slow.
        """
        start = self._skip
        while start < len(part):
            block = np.frombuffer(part, np.uint8)[start : start + _BLOCK_BYTES]
            quotes = _bits(block == ord('"'))
            if part.find(b"\\", start, start + block.size) >= 0:
                escaped = _escaped(_bits(block == ord("\\")))
                quotes &= ~escaped
                start += escaped >> block.size
            start += block.size
            outside = _running_parity(quotes ^ (not self._in_string), block.size)
            self._in_string = not outside[-1]
            yield block, outside
        self._skip = start - len(part)


def _bits(mask: np.ndarray) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


def _escaped(backslashes: int) -> int:
    """The bytes that an escape consumes, by simdjson's method: the subtraction
    borrows through each run of backslashes, and so marks every second byte."""
    return (((backslashes << 1) | _ODD_BITS) - backslashes) ^ _ODD_BITS ^ backslashes


def _running_parity(bits: int, size: int) -> np.ndarray:
    """For each of `size` bits, whether an odd number are set up to and with it."""
    words = np.frombuffer(bits.to_bytes((size + 63) // 64 * 8, "little"), "<u8").copy()
    for shift in (1, 2, 4, 8, 16, 32):
        words ^= words << np.uint64(shift)
    words[1:] ^= -np.bitwise_xor.accumulate(words[:-1] >> np.uint64(63))
    return np.unpackbits(words.view(np.uint8), count=size, bitorder="little").view(bool)
