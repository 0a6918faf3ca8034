# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit serve`, `work` and `validator`, which run until they are stopped."""

import argparse
import asyncio
import os
import resource
import signal
from contextlib import AsyncExitStack
from urllib.parse import quote

from vllm_audit.checking.local_validator import LocalValidator
from vllm_audit.checking.references import served_suspects
from vllm_audit.commands.arguments import KEY_VARIABLE
from vllm_audit.commands.second_process import second_process
from vllm_audit.commands.service import listen, running, warn_of_references
from vllm_audit.config.settings import Config, check_fallbacks, secret
from vllm_audit.standing.spot_costs import LIMITS
from vllm_audit.web.access import is_loopback
from vllm_audit.web.validate_routes import validator_app
from vllm_verify.cli.exits import CommandError
from vllm_verify.client import new_session

# A stream takes two, and the usual soft limit is 1,024.
_WANTED_FILES = 65536


async def run(args: argparse.Namespace, config: Config) -> int:
    key, stop = _check(args, config), asyncio.Event()
    config = config if args.command == "validator" else config.with_budgets()
    raise_file_limit()
    async with AsyncExitStack() as stack:
        if args.command == "serve":
            ready = await _start_gateway(args, config, key, stack, stop)
        elif args.command == "validator":
            ready = await _start_validator(args, config, key, stack)
        else:
            service, ready = await stack.enter_async_context(running(config)), []
            service.start(warn_of_references(service.local))
        for number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        for line in ready:
            print(line)
        await stop.wait()
    return 0


def raise_file_limit() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_FILES if most == resource.RLIM_INFINITY else most
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))


async def _start_gateway(
    args: argparse.Namespace,
    config: Config,
    key: str | None,
    stack: AsyncExitStack,
    stop: asyncio.Event,
) -> list[str]:
    service = await stack.enter_async_context(running(config, has_worker=False))
    service.db.close()  # No connection may cross a fork. It opens new ones.
    pages = await service.stack.enter_async_context(second_process(config, stop.set))
    address = await service.listen(args.host, args.port, key, pages)
    lines = [f"Base URL for {n}: {address}/{quote(n)}/v1" for n in config.providers]
    if config.spot_checks:
        lines.append(f"Spot checks are billed to you: {LIMITS}.")
        lines.append("--no-spot-checks turns them off.")
    if not config.can_judge:
        lines.append(
            "With no --reference or --validator, answers wait for `vllm-audit work`."
        )
    return [*lines, f"The page: {address}/"]


async def _start_validator(
    args: argparse.Namespace, config: Config, key: str | None, stack: AsyncExitStack
) -> list[str]:
    http = await stack.enter_async_context(new_session())
    suspects = served_suspects(http, config, None)
    local = LocalValidator(http, config.references, None, args.policy, suspects)
    app = validator_app(local, config, key)
    address = await listen(app, args.host, args.port, stack)
    stack.callback(asyncio.create_task(warn_of_references(local)).cancel)
    if not config.references:
        print("With no --reference, each body must carry its own `reference`.")
    return [f"The validator: {address}/"]


def _check(args: argparse.Namespace, config: Config) -> str | None:
    """Return the key that callers must give."""
    if args.command == "work":
        if not config.can_judge:
            raise CommandError(
                "Name a validator: --reference, --validator or --config."
            )
        return None
    if args.command == "validator":
        if not config.concurrency:
            raise CommandError("--concurrency must be at least 1.")
        return _listening_key(args, KEY_VARIABLE, "VLLM_API_KEY")
    check_fallbacks(config)
    return _listening_key(args, KEY_VARIABLE)


def _listening_key(args: argparse.Namespace, *variables: str) -> str | None:
    """That of the first variable which is set."""
    if variable := next(filter(os.environ.get, variables), None):
        return secret(variable)
    if not is_loopback(args.host):
        raise CommandError(f"Set {KEY_VARIABLE}: any --host but loopback needs a key.")
    return None
