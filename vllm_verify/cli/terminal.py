# SPDX-License-Identifier: Apache-2.0
"""Writes lines, tables and complaints to a terminal."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from vllm_verify.display.text import printable


def complain(message: str, command: str = "vllm validate") -> None:
    try:
        print(f"{command}: {printable(message)}", file=sys.stderr, flush=True)
    except OSError:  # The full disk that this is about may hold standard error too.
        discard_output(sys.stderr)


def discard_output(file: TextIO) -> None:
    """Python flushes once more as it exits, and a failure would change the status."""
    with open(os.devnull, "w") as sink:
        os.dup2(sink.fileno(), file.fileno())


def json_line(value: Any) -> str:
    """All ASCII, so it is safe on a terminal and in any locale."""
    return json.dumps(value, ensure_ascii=True, allow_nan=False)


def table(rows: Sequence[Sequence[object]], align: str) -> Iterator[str]:
    """Lay out rows; `align` has a `<` or `>` for each column."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        columns = zip(row, align, widths, strict=True)
        yield "  ".join(f"{cell:{side}{n}}" for cell, side, n in columns).rstrip()
