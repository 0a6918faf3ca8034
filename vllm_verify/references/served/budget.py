# SPDX-License-Identifier: Apache-2.0
"""The tokens that a reference may be sent in a day."""

import time

DAY_SECONDS = 86400


class Budget:
    """Days are those of UTC. Its count lasts as long as the process."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self._day, self._tokens = 0.0, 0

    async def add(self, tokens: int) -> int:
        """Returns all that has been sent today."""
        if (today := time.time() // DAY_SECONDS) != self._day:
            self._day, self._tokens = today, 0
        self._tokens += tokens
        return self._tokens

    async def admit(self, cost: int, scored: int, choice: int = 0, n: int = 1) -> None:
        """Raises CheckFailed if `cost` tokens are not to be sent in order to score
        `scored` tokens of that choice of `n`."""
