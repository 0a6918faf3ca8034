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
from vllm_audit.commands.logs import is_logged_error, time_of, upstream_of
from vllm_audit.commands.service import Service, running
from vllm_audit.commands.waiting import finish, until_checked
from vllm_audit.config.settings import Config, check_name
from vllm_audit.gateway.added_fields import has_seed
from vllm_audit.gateway.inspector import Inspector, inspect
from vllm_audit.standing.upstreams import StandingNames
from vllm_audit.store.backlog import fullness
from vllm_audit.store.queue import Queue
from vllm_audit.store.standings import is_known, summaries
from vllm_verify.cli.exits import CommandError, Exit
from vllm_verify.display.text import counted, printable
from vllm_verify.samplers import SAMPLERS
from vllm_verify.saved.records import (
    NO_RECORDED_LOGPROBS,
    Failure,
    Place,
    body_of,
    read_objects,
)
from vllm_verify.verdicts import BadRequest, Draw
from vllm_verify.wire.routes import Route

_MEASURE_EVERY = 200


async def run(args: argparse.Namespace, config: Config) -> int:
    if len(args.provider) > 1:
        raise CommandError(
            "Give one --provider, or let each record's `executor` name it."
        )
    async with running(config, is_one_run=True) as service:
        counts, names, room = Counter[str](), set(), _Room(service)
        standings = StandingNames(config.providers)
        standings.update(await to_thread(summaries, service.db, ()))
        for sample in read_objects(args.files, partial(_sample, args, config)):
            if isinstance(sample, Failure):
                counts["bad"] += 1
                print(printable(f"{sample.place}: {sample.detail}"), file=sys.stderr)
            elif sample is None:
                counts["errors"] += 1
            else:
                names.add(provider := sample.provider)
                upstream = upstream_of(sample.response, sample.route)
                standing = standings.of(provider, sample.request, upstream)
                answer_id, sample = (
                    _answer_id(sample),
                    replace(sample, provider=standing),
                )
                is_new = await room.put(answer_id, sample)
                counts["queued" if is_new else "known"] += 1
        await to_thread(room.inspector.write)
        print(
            f"{counts['queued']:,} queued, {counts['known']:,} known already, "
            f"{counts['bad']:,} unreadable."
        )
        if counts["errors"]:
            print(f"Left out: {counted(counts['errors'], 'logged error')}.")
        status = 0
        if service.worker.slots:
            await until_checked(service)
            status = await finish(service, names)
    return Exit.WRONG_CALL if counts["bad"] and status != Exit.FRAUD else status


class _Room:
    """Keeps the queue within its bounds, by waiting for verdicts."""

    def __init__(self, service: Service) -> None:
        self._service, self._left = service, 0
        self.inspector = Inspector(service.db)

    async def put(self, answer_id: str, sample: AuditedAnswer) -> bool:
        service = self._service
        if self._left <= 0 and not await to_thread(is_known, service.db, answer_id):
            if not await self._measure() and service.worker.slots:
                await until_checked(service)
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
) -> AuditedAnswer | None:
    """None for a logged error, which is no answer."""
    if is_logged_error(record):
        return None
    record |= body_of(record)
    if not isinstance(record["request"], dict):
        raise BadRequest("`request` must be the request as it was sent.")
    given = args.provider[0].partition("=")[0] if args.provider else None
    file_name = Path(place.file.removesuffix(".gz")).stem
    try:
        name = check_name(given or str(record.get("executor") or file_name))
    except ValueError as error:
        raise BadRequest(str(error)) from None
    record |= NO_RECORDED_LOGPROBS if config.references else {}
    provider, request = config.providers.get(name), record["request"]
    given_draw = args.draw or record.get("draw") or (provider and provider.draw)
    sampler = args.sampler or record.get("sampler")
    draw = given_draw or ("vllm" if sampler else _draw(record))
    if sampler and (sampler not in SAMPLERS or draw != "vllm"):
        raise BadRequest(f"`sampler` is for the draw `vllm`: {', '.join(SAMPLERS)}.")
    if provider and draw == "vllm":
        sampler = sampler or provider.sampler
    if draw not in list(Draw):
        raise BadRequest("`draw` must be `contract`, `vllm` or `any`.")
    model = provider and provider.models.get(str(request.get("model")))
    response = record["response"]
    return AuditedAnswer(
        *(name, Route.of(request, response), request, response, Draw(draw)),
        model=model or record.get("model"),
        profile=record.get("profile") or (provider and provider.profile) or None,
        is_draw_fixed=bool(
            args.draw or sampler or given_draw and not record.get("fallback")
        ),
        signature=record.get("signature"),
        public_key=record.get("public_key"),
        time=time_of(record),
        sampler=sampler,
        reference=record.get("reference"),
        # Never the record's, which would let a file set aside a provider's evidence.
        policy=provider.policy if provider else None,
        suspects=record.get("suspects"),
    )


def _draw(record: dict[str, Any]) -> Draw:
    request = record["request"]
    if request.get("inference_id") is not None:
        return Draw.CONTRACT
    is_seeded = has_seed(request) and request.get("return_token_ids")
    return Draw.VLLM if is_seeded else Draw.ANY
