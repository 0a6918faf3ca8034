# SPDX-License-Identifier: Apache-2.0
"""For the commands that end with a verdict."""

import asyncio
import time
from collections.abc import Collection

from vllm_audit.config import ConfigError
from vllm_audit.service import Service
from vllm_audit.store.standings import Summary
from vllm_audit.web.wording import SKIPPED, describe
from vllm_verify.rendering.text import counted, printable

_PATIENCE_SECONDS = 20


async def until_checked(service: Service, names: Collection[str]) -> list[Summary]:
    while True:
        own = [
            summary for summary in await service.summaries() if summary.name in names
        ]
        if not any(summary.pending for summary in own):
            return own
        since = service.worker.unavailable_since
        if since and time.monotonic() - since > _PATIENCE_SECONDS:
            raise ConfigError(
                "No validator is available. The answers stay in the queue."
            )
        await asyncio.sleep(0.2)


def report(summaries: list[Summary]) -> int:
    """Print each provider's state, and return the exit status."""
    for summary in summaries:
        standing = summary.standing
        counts = ", ".join(
            f"{n:,} {verdict}" for verdict, n in standing.verdicts.items()
        )
        print(printable(f"{summary.name}: {standing.state}. {describe(standing)}"))
        print(f"  {counts}, over {counted(standing.tokens, 'token')}.")
        for reason, count in standing.reasons.items():
            print(printable(f"  {count:,} {reason}"))
        for cause, count in summary.skipped.items():
            print(f"  Skipped {count:,}: {SKIPPED.get(cause, cause)}.")
    if any(summary.standing.state == "fraud" for summary in summaries):
        return 1
    is_ok = (
        s.standing.state == "ok" and s.standing.verdicts["honest"] for s in summaries
    )
    return 0 if all(is_ok) else 3
