# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit import`: saved logs join the queue. To repeat it adds nothing."""

import argparse
import hashlib
import json
import sys
from asyncio import to_thread
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.commands.service import Service, running
from vllm_audit.config.settings import Config
from vllm_audit.gateway.inspector import Inspector
from vllm_audit.logs.litellm import (
    PROVIDER_ERROR,
    Skipped,
    is_litellm_line,
    may_lack_fields,
    read_line,
)
from vllm_audit.logs.records import (
    answer_in,
    is_logged_error,
    provider_name,
    upstream_of,
)
from vllm_audit.standing.inspection import inspect
from vllm_audit.standing.summary import Summary
from vllm_audit.standing.upstreams import StandingNames
from vllm_audit.standing.validator_health import OUTAGES
from vllm_audit.store.backlog import fullness
from vllm_audit.store.queue import Queue
from vllm_audit.store.standings import is_known, summaries
from vllm_audit.web.wording import SKIPPED
from vllm_verify.cli.exits import CommandError, Exit
from vllm_verify.client import Cause
from vllm_verify.display.text import counted, printable
from vllm_verify.saved.records import Failure, Place, read_objects

_MEASURE_EVERY = 200
_UNAVAILABLE = *OUTAGES, Cause.NOT_A_VALIDATOR
_PARTIAL = (
    "LiteLLM's log omits fields such as `repetition_penalty`, so it convicts nobody. "
    "If your apps send any, confirm a `suspect` with `vllm-audit probe`."
)


async def run(args: argparse.Namespace, config: Config) -> int:
    if len(args.provider) > 1:
        raise CommandError(
            "Give one --provider, or let each record's `executor` name it."
        )
    async with running(config, is_one_run=True) as service:
        counts, names, room = Counter[str](), set(), _Room(service)
        left_out = Counter[str]()
        standings = StandingNames(config.providers)
        standings.update(await to_thread(summaries, service.db, ()))
        for sample in read_objects(args.files, partial(_sample, args, config)):
            if isinstance(sample, Failure):
                counts["bad"] += 1
                print(printable(f"{sample.place}: {sample.detail}"), file=sys.stderr)
            elif isinstance(sample, Skipped):
                left_out[sample.cause] += 1
            else:
                names.add(provider := sample.provider)
                upstream = upstream_of(sample.response, sample.route)
                standing = standings.of(provider, sample.request, upstream)
                own = replace(sample, provider=standing)
                is_new = await room.put(_answer_id(sample), own)
                counts["queued" if is_new else "known"] += 1
                counts["partial"] += may_lack_fields(sample)
        await to_thread(room.inspector.write)
        print(
            f"{counts['queued']:,} queued, {counts['known']:,} known already, "
            f"{counts['bad']:,} unreadable."
        )
        if errors := left_out.pop(PROVIDER_ERROR, 0):
            print(f"Left out: {counted(errors, 'logged error')}.")
        for cause, count in left_out.items():
            print(f"Left out {count:,}: {SKIPPED[cause]}.")
        if counts["partial"]:
            print(_PARTIAL)
        status = await _finish(service, names) if service.worker.slots else 0
    return Exit.WRONG_CALL if counts["bad"] and status != Exit.FRAUD else status


async def _finish(service: Service, names: set[str]) -> int:
    """Wait for the verdicts, print each state, and return the exit status."""
    await service.until_checked()
    await service.worker.finish(names)
    summaries = await service.summaries(names)
    for summary in summaries:
        _print(summary)
    states = {summary.state for summary in summaries}
    if "fraud" in states:
        return Exit.FRAUD
    left = await to_thread(service.queue.backlog)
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


class _Room:
    """Keeps the queue within its bounds, by waiting for verdicts."""

    def __init__(self, service: Service) -> None:
        self._service, self._left = service, 0
        self.inspector = Inspector(service.db)

    async def put(self, answer_id: str, sample: AuditedAnswer) -> bool:
        service = self._service
        if self._left <= 0 and not await to_thread(is_known, service.db, answer_id):
            if not await self._measure() and service.worker.slots:
                await service.until_checked()
            if not (self._left or await self._measure()):
                raise CommandError(
                    "The queue is full. Once it has room, import the same files again."
                )
        is_new = await to_thread(service.queue.put, answer_id, sample)
        self._left -= is_new
        if is_new:
            self.inspector.add(sample, inspect(sample), answer_id)
        return is_new

    async def _measure(self) -> int:
        config = self._service.config
        await to_thread(self.inspector.write)
        backlog = await to_thread(Queue(self._service.db).backlog)
        free = config.max_pending - sum(group.answers for group in backlog)
        self._left = min(free, _MEASURE_EVERY) if fullness(config, backlog) < 1 else 0
        return self._left


def _answer_id(sample: AuditedAnswer) -> str:
    identity = [sample.provider, sample.request, sample.response]
    text = json.dumps(identity, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _sample(
    args: argparse.Namespace, config: Config, place: Place, record: dict[str, Any]
) -> AuditedAnswer | Skipped:
    given = args.provider[0].partition("=")[0] if args.provider else None
    if is_litellm_line(record):
        return read_line(record, config, given)
    if is_logged_error(record):
        return Skipped("", PROVIDER_ERROR)
    file_name = Path(place.file.removesuffix(".gz")).stem
    name = provider_name(given or str(record.get("executor") or file_name))
    record |= {"draw": args.draw, "fallback": None} if args.draw else {}
    record |= {"sampler": args.sampler} if args.sampler else {}
    return answer_in(record, config, name)
