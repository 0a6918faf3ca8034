# SPDX-License-Identifier: Apache-2.0
"""An artifact's positions, with no Python object for each listed entry.

The native core takes only positions that are plainly well formed. Any others, and all
of them where it is not built, stay a list of Position.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any, NamedTuple, overload

import msgspec
import numpy as np

from vllm.v1.sample import exact_draw
from vllm_verify.verdicts import BadRequest
from vllm_verify.wire.document import decode_metered

LOCATED = np.dtype([("begin", np.int64), ("end", np.int64), ("count", np.int64)])


class Position(NamedTuple):
    token: str
    logprobs: dict[str, str]


class PackedPositions(Sequence[Position]):
    """Positions that stay in their JSON text. Indexing decodes one."""

    __slots__ = ("_all", "_rows", "drawn", "text")

    def __init__(self, text: bytes, located: np.ndarray, rows: range) -> None:
        # A stream has one of these for each chunk, so they share one array.
        self.text, self._all, self._rows = text, located, rows
        self.drawn: Any = None
        """Where vllm.validation.draws keeps the replay's arrays for Stage 2."""

    @property
    def located(self) -> np.ndarray:
        """LOCATED [n] Where each position is, and how many entries it lists."""
        return self._all[self._rows.start : self._rows.stop]

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Position: ...

    @overload
    def __getitem__(self, index: slice) -> list[Position]: ...

    def __getitem__(self, index: int | slice) -> Position | list[Position]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        begin, end, _ = self._all[self._rows[index]].item()
        return Position(**msgspec.json.decode(self.text[begin:end]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | PackedPositions) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


def pack_positions(positions: Sequence[Position]) -> Sequence[Position]:
    """The same positions: packed, if the native core takes them all."""
    if isinstance(positions, PackedPositions) or not exact_draw.NATIVE:
        return positions
    try:
        for position in positions:
            "".join(position.logprobs)  # `encode` would take a number for a name.
        text = msgspec.json.encode(
            [{"token": p.token, "logprobs": p.logprobs} for p in positions]
        )
    except (TypeError, UnicodeEncodeError):
        return positions
    located = np.frombuffer(exact_draw.core.locate_positions(text), LOCATED)
    if not len(located):
        return positions
    return PackedPositions(text, located, range(len(located)))


def join_positions(pieces: Sequence[Any]) -> Sequence[Any]:
    """Join the `positions` of one body's chunks, each a JSON list or packed."""
    pieces = [piece for piece in pieces if piece]
    if set(map(type, pieces)) == {PackedPositions}:
        rows = np.fromiter(chain.from_iterable(p._rows for p in pieces), np.int64)
        return PackedPositions(pieces[0].text, pieces[0]._all[rows], range(len(rows)))
    return [
        item._asdict() if isinstance(piece, PackedPositions) else item
        for piece in pieces
        for item in piece
    ]


def decode_packed(data: bytes) -> Any:
    """Like `decode_metered`, but the response's `positions` may be PackedPositions."""
    if not exact_draw.NATIVE:
        return decode_metered(data)
    envelope, located, ends = exact_draw.core.split_body(data)
    if ends:
        located = np.frombuffer(located, LOCATED)
        bounds = pairwise([0, *memoryview(ends).cast("q")])

        def read_constant(name: str) -> Any:
            if name == "NaN":  # The scanner left one in place of each array.
                return PackedPositions(data, located, range(*next(bounds)))
            return float(name)

        # An error has to name its place in the whole body.
        with suppress(BadRequest):
            return decode_metered(envelope, read_constant)
    return decode_metered(data)
