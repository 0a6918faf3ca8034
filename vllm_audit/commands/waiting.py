# SPDX-License-Identifier: Apache-2.0
"""For the commands that end with a verdict."""

import asyncio
import time
from collections.abc import Collection

from vllm_audit.commands.service import Service
from vllm_audit.config.routers import split_standing
from vllm_audit.standing.summary import Summary
from vllm_audit.standing.validator_health import OUTAGES
from vllm_audit.web.wording import SKIPPED
from vllm_verify.cli.exits import CommandError, Exit
from vllm_verify.client import Cause
from vllm_verify.display.text import counted, printable

_PATIENCE_SECONDS = 20
_UNAVAILABLE = *OUTAGES, Cause.NOT_A_VALIDATOR


async def until_checked(service: Service, provider: str | None = None) -> bool:
    """Wait for the run's own answers, or for those of one provider. False if the
    validators keep failing some."""
    read_backlog = service.db.cached(service.queue.backlog)
    while backlog := [
        group
        for group in await asyncio.to_thread(read_backlog)
        if provider in (None, split_standing(group.provider)[0])
    ]:
        since = service.worker.failing_since
        is_late = since and time.monotonic() - since > _PATIENCE_SECONDS
        all_failed = all(group.trouble for group in backlog)
        if is_late and (all_failed or service.validators.are_resting):
            return False
        await asyncio.sleep(0.1)
    return True


async def finish(service: Service, names: Collection[str]) -> int:
    """Print each provider's state, and return the exit status."""
    await service.worker.finish(names)
    summaries = await service.summaries(names)
    for summary in summaries:
        _print(summary)
    states = {summary.state for summary in summaries}
    if "fraud" in states:
        return Exit.FRAUD
    left = await asyncio.to_thread(service.queue.backlog)
    if any(group.trouble in _UNAVAILABLE for group in left):
        raise CommandError("No validator is available. The answers stay in the queue.")
    return Exit.OK if states == {"ok"} and not left else Exit.INCONCLUSIVE


def _print(summary: Summary) -> None:
    standing = summary.standing
    counts = ", ".join(f"{n:,} {verdict}" for verdict, n in standing.verdicts.items())
    lines = [
        f"{summary.name}: {summary.state}. {summary.why}",
        f"  {counts}, over {counted(standing.tokens, 'token')}.",
        *(f"  {count:,} {reason}" for reason, count in standing.reasons.items()),
        *(f"  Skipped {n:,}: {SKIPPED.get(c, c)}." for c, n in summary.skipped.items()),
        *(f"  Found: {finding.detail}" for finding in standing.findings),
        f"  Next: {summary.next_step}",
    ]
    print("\n".join(map(printable, lines)))
