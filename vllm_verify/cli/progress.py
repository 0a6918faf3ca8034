# SPDX-License-Identifier: Apache-2.0
"""Counts records on standard error, when that is a terminal."""

import sys
from typing import TextIO

from tqdm import tqdm


class Progress(tqdm):
    def __init__(self) -> None:
        super().__init__(unit=" records", leave=False, disable=not sys.stderr.isatty())

    def print(self, line: str, file: TextIO) -> None:
        """Print above the count."""
        if file.isatty():
            self.clear()
        print(line, file=file)
        if file.isatty():
            self.refresh()
