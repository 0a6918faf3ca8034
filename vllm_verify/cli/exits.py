# SPDX-License-Identifier: Apache-2.0
"""The ways in which the command ends."""

from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    FRAUD = 1
    WRONG_CALL = 2
    INCONCLUSIVE = 3
    CRASH = 70  # EX_SOFTWARE
    INTERRUPTED = 130
    BROKEN_PIPE = 141
    TERMINATED = 143


class Interrupted(KeyboardInterrupt):
    def __init__(self, status: Exit) -> None:
        self.status = status


class CommandError(Exception):
    """Stops a command or a page's action, with a sentence that tells the user why."""
