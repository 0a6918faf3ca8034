# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit serve` and `vllm-audit work`, which run until they are stopped."""

import argparse
import asyncio
import os
import resource
import signal
from urllib.parse import quote

from vllm_audit.commands.arguments import KEY_VARIABLE
from vllm_audit.commands.service import running, warn_of_references
from vllm_audit.config.settings import Config, ConfigError, check_fallbacks, secret
from vllm_audit.web.access import is_loopback

# A stream takes two, and the usual soft limit is 1,024.
_WANTED_FILES = 65536


async def run(args: argparse.Namespace, config: Config) -> int:
    key = _check(args, config)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_FILES if most == resource.RLIM_INFINITY else most
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
    stop = stop_event()
    async with running(config) as service:
        service.start(warn_of_references(service.judges))
        if args.command == "serve":
            address = await service.listen(args.host, args.port, key)
            for name in config.providers:
                print(f"Base URL for {name}: {address}/{quote(name)}/v1")
            if not config.can_judge:
                print("With no judge named, answers wait for `vllm-audit work`.")
            print(f"The page: {address}/", flush=True)
        await stop.wait()
    return 0


def stop_event() -> asyncio.Event:
    stop = asyncio.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def _check(args: argparse.Namespace, config: Config) -> str | None:
    """Return the gateway's key."""
    if args.command == "work":
        if not config.can_judge:
            raise ConfigError("Name a validator: --reference, --validator or --config.")
        return None
    check_fallbacks(config)
    return listening_key(args, KEY_VARIABLE)


def listening_key(args: argparse.Namespace, *variables: str) -> str | None:
    """That of the first variable which is set."""
    if not 0 <= args.port < 2**16:
        raise ConfigError("--port must be from 0 to 65535.")
    if variable := next(filter(os.environ.get, variables), None):
        return secret(variable)
    if not is_loopback(args.host):
        raise ConfigError(f"Off loopback, everything needs a key. Set {KEY_VARIABLE}.")
    return None
