# SPDX-License-Identifier: Apache-2.0
"""What checking costs. Each module has `rows()`, and `__main__` prints them all."""

from typing import NamedTuple


class Row(NamedTuple):
    job: str
    measured: str
    """A ratio to a peer in the same run, with the figures behind it."""
    target: str
    is_met: bool
