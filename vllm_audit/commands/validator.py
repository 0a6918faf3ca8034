# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit validator`, which runs until it is stopped."""

import argparse
import asyncio
from contextlib import AsyncExitStack

from vllm_audit.checking.local_validator import LocalValidator
from vllm_audit.checking.references import served_suspects
from vllm_audit.commands.arguments import KEY_VARIABLE
from vllm_audit.commands.serve import listening_key, stop_event
from vllm_audit.commands.service import listen, new_session, warn_of_references
from vllm_audit.config.settings import Config, ConfigError
from vllm_audit.web.validate_routes import validator_app


async def run(args: argparse.Namespace, config: Config) -> int:
    key = listening_key(args, KEY_VARIABLE, "VLLM_API_KEY")
    if not config.concurrency:
        raise ConfigError("--concurrency must be at least 1.")
    stop = stop_event()
    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(new_session())
        suspects = served_suspects(http, config, None)
        judges = LocalValidator(http, config.references, None, args.policy, suspects)
        stack.callback(asyncio.create_task(warn_of_references(judges)).cancel)
        app = validator_app(judges, config.concurrency, key)
        address = await listen(app, args.host, args.port, stack)
        if not config.references:
            print("With no --reference, each body must carry its own `reference`.")
        print(f"The validator: {address}/", flush=True)
        await stop.wait()
    return 0
