# SPDX-License-Identifier: Apache-2.0
"""Benchmarks print Markdown, ready for docs/."""

from collections.abc import Iterable, Sequence
from itertools import chain


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in chain((header, ["---"] * len(header)), rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print(flush=True)
