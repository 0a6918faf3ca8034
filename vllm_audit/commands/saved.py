# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit check` and `calibrate`: the shared commands, with a judge of our own."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import TextIO

import aiohttp

from vllm_audit.bundle.archive import is_zip
from vllm_audit.checking.local_validator import LocalValidator
from vllm_audit.checking.references import served_suspects
from vllm_audit.commands.bundles import check_bundle
from vllm_audit.config.settings import Config, ConfigError
from vllm_verify.cli import calibrate, check, run_command
from vllm_verify.cli.exits import CommandError
from vllm_verify.policies.built_in import PRODUCTION


def main(args: argparse.Namespace, configure: Callable[[], Config]) -> int:
    def run(out: TextIO) -> int:
        try:
            config = configure()
            has_own_policy = args.policy and args.command == "calibrate"
            if args.url and (config.references or has_own_policy):
                raise ConfigError("A --url has its own reference and policy.")
            if args.url and config.suspects:
                raise ConfigError("A --url has its own suspects. Give --suspect to it.")
            own = partial(_judges, config, args.policy)
            if args.command == "calibrate":
                return calibrate.run(args, out, own_judge=own)
            is_live = args.url or config.references or config.suspects
            live = partial(check.run, args, out, own_judge=own) if is_live else None
            if any(map(is_zip, args.files)):
                return check_bundle(args, out, live)
            if live:
                return live()
            return check.run(args, out, recorded_policy=PRODUCTION)
        except ConfigError as error:
            raise CommandError(str(error)) from None

    return run_command("vllm-audit", run)


async def _judges(
    config: Config, policy: str | None, http: aiohttp.ClientSession
) -> LocalValidator:
    suspects = served_suspects(http, config, None)
    judges = LocalValidator(http, config.references, None, policy, suspects)
    if problems := await judges.examine() + await judges.examine_suspects():
        raise ConfigError(" ".join(problems))
    return judges
