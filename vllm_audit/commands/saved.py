# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit check` and `calibrate`: the shared commands, with a judge of our own."""

import argparse
from functools import partial
from typing import TextIO

import aiohttp

from vllm_audit.bundle.archive import is_zip
from vllm_audit.config.settings import Config
from vllm_verify.cli import calibrate, check
from vllm_verify.cli.exits import CommandError
from vllm_verify.cli.terminal import complain
from vllm_verify.client import ValidatorClient
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.wire.bare_jobs import BareJob
from vllm_verify.wire.request import Job


def run(args: argparse.Namespace, config: Config, out: TextIO) -> int:
    has_own_policy = args.policy and args.command == "calibrate"
    if args.url and (config.references or has_own_policy):
        raise CommandError("A --url has its own reference and policy.")
    if args.url and config.suspects:
        raise CommandError("A --url has its own suspects. Give --suspect to it.")

    async def own_judge(http: aiohttp.ClientSession) -> ValidatorClient:
        # These and the bundle's load SQLAlchemy, which other checks do without.
        from vllm_audit.checking.local_validator import LocalValidator
        from vllm_audit.checking.references import served_suspects

        suspects = served_suspects(http, config, None)
        local = LocalValidator(http, config.references, None, args.policy, suspects)
        await local.require_ready()
        if local.limits and args.command == "calibrate":
            raise CommandError(
                f"A policy is fitted to scored answers. {local.limits[0]}"
            )
        for limit in local.limits:
            complain(limit, "vllm-audit")
        return local

    kind = Job if args.url else BareJob
    if args.command == "calibrate":
        return calibrate.run(args, out, kind, own_judge)
    args.precision = config.precision
    run_check, live = partial(check.run, args, out, kind), None
    if args.url or config.references or config.suspects:
        has_reference = bool(config.references)
        live = partial(run_check, own_judge=own_judge, has_reference=has_reference)
    if any(map(is_zip, args.files)):
        from vllm_audit.commands.bundles import check_bundle

        return check_bundle(args, out, live)
    return live() if live else run_check(recorded_policy=PRODUCTION)
