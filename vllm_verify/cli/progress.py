# SPDX-License-Identifier: Apache-2.0
"""A progress bar on standard error, when that is a terminal."""

import sys
from collections.abc import Sequence
from typing import TextIO

from tqdm import tqdm

from vllm_verify.cli.outcomes import Checked, Outcome
from vllm_verify.display.text import counted
from vllm_verify.saved.text import total_size


class Progress(tqdm):
    """Measured in bytes, because the records are not counted before they are read."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._records = 0
        super().__init__(
            total=total_size(paths),
            unit="B",
            unit_scale=True,
            leave=False,
            file=sys.stderr,
            disable=not sys.stderr.isatty(),
        )

    def advance(self, outcome: Outcome) -> None:
        place = outcome.record.place if isinstance(outcome, Checked) else outcome.place
        self._records += 1
        self.set_postfix_str(counted(self._records, "record"), refresh=False)
        self.update(place.size)

    def print(self, line: str, file: TextIO) -> None:
        """Print above the bar."""
        if file.isatty():
            self.clear()
        print(line, file=file)
        if file.isatty():
            self.refresh()
