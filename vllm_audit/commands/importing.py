# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit import`: saved logs join the queue. To repeat it adds nothing."""

import argparse
import asyncio
import hashlib
import json
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, get_args

from vllm_audit.commands.waiting import report, until_checked
from vllm_audit.config import Config, ConfigError, DrawName, check_name
from vllm_audit.sample import Sample, route_of
from vllm_audit.service import running
from vllm_audit.store.queue import Queue
from vllm_verify.rendering.text import printable
from vllm_verify.saved.records import Failure, Place, body_of, read_objects
from vllm_verify.verdicts import BadRequest


async def run(args: argparse.Namespace, config: Config) -> int:
    if len(args.provider) > 1:
        raise ConfigError(
            "Give one --provider, or let each record's `executor` name it."
        )
    async with running(config, needs_database=True) as service:
        queue, counts, names = Queue(service.db), Counter[str](), set()
        for sample in read_objects(args.files, partial(_sample, args, config)):
            if isinstance(sample, Failure):
                counts["bad"] += 1
                print(printable(f"{sample.place}: {sample.detail}"), file=sys.stderr)
                continue
            identity = json.dumps(
                [sample.provider, sample.request, sample.response], sort_keys=True
            )
            answer_id = hashlib.sha256(identity.encode()).hexdigest()[:32]
            is_new = await asyncio.to_thread(
                queue.put, answer_id, sample.provider, sample.pack()
            )
            counts["queued" if is_new else "known"] += 1
            names.add(sample.provider)
        print(
            f"{counts['queued']:,} queued, {counts['known']:,} known already, "
            f"{counts['bad']:,} unreadable."
        )
        status = 0
        if config.can_judge and config.concurrency:
            status = report(await until_checked(service, names))
    return 2 if counts["bad"] and status != 1 else status


def _sample(
    args: argparse.Namespace, config: Config, place: Place, record: dict[str, Any]
) -> Sample:
    record |= body_of(record)
    if not isinstance(record["request"], dict):
        raise BadRequest("`request` must be the request as it was sent.")
    given = args.provider[0].partition("=")[0] if args.provider else None
    try:
        name = check_name(given or str(record.get("executor") or Path(place.file).stem))
    except ValueError as error:
        raise BadRequest(str(error)) from None
    provider, request = config.providers.get(name), record["request"]
    draw = (
        args.draw or record.get("draw") or (provider and provider.draw) or _draw(record)
    )
    if draw not in get_args(DrawName):
        raise BadRequest("`draw` must be `contract`, `vllm` or `any`.")
    model = provider and provider.models.get(str(request.get("model")))
    return Sample(
        *(name, route_of(request), request, record["response"], draw),
        model=model or record.get("model"),
        profile=record.get("profile") or (provider and provider.profile) or None,
    )


def _draw(record: dict[str, Any]) -> DrawName:
    request = record["request"]
    if request.get("inference_id") is not None:
        return "contract"
    is_seeded = request.get("seed") not in (None, -1)
    return "vllm" if is_seeded and request.get("return_token_ids") else "any"
