# SPDX-License-Identifier: Apache-2.0
"""Background work that outlives any one failure."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from vllm_audit.store.database import DatabaseDown

logger = logging.getLogger("vllm_audit")
_QUIET_SECONDS = 60
_warned_at: dict[str, float] = {}


def warn(kind: str, message: object) -> None:
    """Once a minute for each kind, however often it happens."""
    if time.monotonic() - _warned_at.get(kind, -_QUIET_SECONDS) >= _QUIET_SECONDS:
        _warned_at[kind] = time.monotonic()
        logger.warning("%s: %s", kind, message)


def first_line(error: Exception) -> str:
    return str(getattr(error, "orig", error)).partition("\n")[0]


async def repeat(step: Callable[[], Awaitable[bool | None]], pause: float) -> None:
    """A step that returns True is repeated at once."""
    while True:
        try:
            if await step():
                continue
        except DatabaseDown as error:
            warn("The database is down", first_line(error))
        except Exception:
            logger.exception("A step failed, and will be tried again.")
        await asyncio.sleep(pause)
