# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit probe`: sends its own prompts through a gateway of its own."""

import argparse
import asyncio
import json
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import quote

from tqdm import tqdm

from vllm_audit.checking.background import warn
from vllm_audit.commands.service import Service, running
from vllm_audit.commands.waiting import finish, until_checked
from vllm_audit.config.settings import Config
from vllm_audit.gateway.own_prompts import make_request
from vllm_audit.standing.summary import Summary
from vllm_verify.backoff import doubled
from vllm_verify.cli.exits import CommandError
from vllm_verify.client import Client, Trouble, retry
from vllm_verify.wire.routes import Route

_TOKENS_AN_ANSWER, _AT_ONCE = 128, 4
_BUSY = 429, 503, 529
_MOST_TRIES, _LONGEST_WAIT_SECONDS = 8, 600


async def run(args: argparse.Namespace, config: Config) -> int:
    names = [text.partition("=")[0] for text in args.provider] or list(config.providers)
    if len(names) != 1 or not config.can_judge or not config.concurrency:
        raise CommandError(
            "A probe needs one --provider, and a --reference or a --validator."
        )
    if args.budget < 1:
        raise CommandError("--budget must be at least 1.")
    # It asks the provider itself, whatever that has been found to be.
    direct = {"fallback": None, "block": False}
    own = {name: p.model_copy(update=direct) for name, p in config.providers.items()}
    config = config.model_copy(
        update={"sample_rate": 1, "spot_checks": False, "providers": own}
    )
    async with running(config, is_one_run=True) as service:
        await service.local.require_ready()  # Before anything is bought.
        call = await _connect(service, names[0])
        model = args.model or _first_model(await call("/v1/models", None))
        with tqdm(total=args.budget, unit="token", disable=None) as progress:
            left = args.budget
            before = await service.summaries(names)
            while left > 0:
                limits = _limits(left)
                requests = (make_request(model, limit) for limit in limits)
                replies = await asyncio.gather(*(call(Route.CHAT, r) for r in requests))
                spent = sum(map(_spent, replies, limits))
                left -= spent
                are_checked = await until_checked(service)
                found = await service.summaries(names)
                progress.update(spent)
                progress.set_postfix_str(found[0].state)
                is_stuck = _checked(found) == _checked(before)
                # More tokens would not lift the doubt about a validator either.
                is_settled = found[0].standing.state in ("fraud", "unverifiable")
                if is_stuck or is_settled or not are_checked:
                    break
                before = found
        return await finish(service, names)


async def _connect(service: Service, name: str) -> Callable[[str, Any], Awaitable[Any]]:
    key = secrets.token_hex(16)
    base = f"{await service.listen('127.0.0.1', 0, key)}/{quote(name)}/v1"
    client = Client(service.http, base, {"Authorization": f"Bearer {key}"})

    async def call(path: str, body: Any) -> Any:
        send = partial(client.send, path, body and json.dumps(body).encode())
        text = await retry(send, partial(_pause_after, f"{name} failed on {path}"))
        try:
            return json.loads(text.decode(errors="replace"))
        except (ValueError, RecursionError):
            raise CommandError(
                f"{name} gave no JSON on {path}: {text[:300]!r}"
            ) from None

    return call


def _pause_after(problem: str, trouble: Trouble, tries: int) -> float:
    wait = trouble.retry_after or doubled(1, tries - 1, _LONGEST_WAIT_SECONDS)
    if wait > _LONGEST_WAIT_SECONDS:
        problem += f", and asks for a wait of {wait:,.0f} s"
    elif trouble.status in _BUSY and tries < _MOST_TRIES:
        warn(f"{problem} with {trouble.status}", f"waiting {wait:.0f} s")
        return wait
    raise CommandError(f"{problem}. {trouble}")


def _checked(summaries: list[Summary]) -> int:
    return sum(each.standing.checked for each in summaries)


def _limits(left: int) -> list[int]:
    starts = range(0, left, _TOKENS_AN_ANSWER)[:_AT_ONCE]
    return [min(_TOKENS_AN_ANSWER, left - start) for start in starts]


def _first_model(listing: Any) -> str:
    try:
        return str(listing["data"][0]["id"])
    except (LookupError, TypeError):
        raise CommandError(
            "The provider lists no model. Name one with --model."
        ) from None


def _spent(reply: Any, limit: int) -> int:
    try:
        return max(int(reply["usage"]["completion_tokens"]), 1)
    except (LookupError, TypeError, ValueError):
        return limit
