# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit import`: saved logs join the queue. To repeat it adds nothing."""

import argparse
import asyncio
import hashlib
import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from vllm_audit.commands.waiting import report, until_checked
from vllm_audit.config import Config, ConfigError, DrawName, check_name
from vllm_audit.files.splitting import split_objects
from vllm_audit.files.text import Unreadable, display_name, open_text
from vllm_audit.rendering.text import printable
from vllm_audit.sample import Sample, route_of
from vllm_audit.service import running
from vllm_audit.store.queue import Queue


async def run(args: argparse.Namespace, config: Config) -> int:
    if len(args.provider) > 1:
        raise ConfigError(
            "Give one --provider, or let each record's `executor` name it."
        )
    async with running(config, needs_database=True) as service:
        queue, counts, names = Queue(service.db), Counter[str](), set()
        for sample in _samples(args, config, counts):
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
        if config.validators and config.concurrency:
            status = report(await until_checked(service, names))
    return 2 if counts["bad"] and status != 1 else status


def _samples(
    args: argparse.Namespace, config: Config, counts: Counter[str]
) -> Iterator[Sample]:
    def complain(place: str, problem: object) -> None:
        counts["bad"] += 1
        print(printable(f"{place}: {problem}"), file=sys.stderr)

    for path in args.files:
        piece = None
        try:
            with open_text(path) as (text, _):
                for piece in split_objects(text):
                    try:
                        yield _sample(
                            _record(piece.text, piece.problem), path, args, config
                        )
                    except (ValueError, RecursionError) as error:
                        complain(f"{display_name(path)}:{piece.line}", error)
            if piece is None:
                complain(display_name(path), "The file holds no record.")
        except Unreadable as error:
            complain(display_name(path), error)


def _record(text: str, problem: str | None) -> dict[str, Any]:
    if problem:
        raise ValueError(problem)
    try:
        record = json.loads(text.encode())
    except UnicodeEncodeError:
        # A guess at the code page could change the answer's text, which is fraud.
        raise ValueError(
            "The record is not valid Unicode; save the file as UTF-8."
        ) from None
    if isinstance(record.get("request"), str):  # A proxy logs the bytes that it saw.
        record["request"] = json.loads(record["request"])
    if not isinstance(record.get("request"), dict) or "response" not in record:
        raise ValueError("The record needs a `request` and a `response`.")
    return record


def _sample(
    record: dict[str, Any], path: str, args: argparse.Namespace, config: Config
) -> Sample:
    given = args.provider[0].partition("=")[0] if args.provider else None
    name = check_name(given or str(record.get("executor") or Path(path).stem))
    provider, request = config.providers.get(name), record["request"]
    draw = (
        args.draw or record.get("draw") or (provider and provider.draw) or _draw(record)
    )
    if draw not in get_args(DrawName):
        raise ValueError("`draw` must be `contract`, `vllm` or `any`.")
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
