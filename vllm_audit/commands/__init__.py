# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit`. Each command is a module, which is loaded only when it is run."""

import argparse
import asyncio
import importlib
import logging
import os
from contextlib import redirect_stdout
from functools import partial
from typing import Any, TextIO

from vllm_audit.commands.arguments import REFERENCE_KEY_VARIABLE, make_parser
from vllm_audit.config.settings import Config, load_config, secret
from vllm_verify.cli import run_command
from vllm_verify.cli.exits import CommandError

_MODULES = {"import": "importing", "work": "serve", "validator": "serve"}
# Each option of a reference, and its key in the config.
_OF_A_REFERENCE = {
    "reference_key_env": "api_key_env",
    "reference_model": "reference_model",
    "reference_budget": "daily_budget",
    "tokenizer": "tokenizer",
    "policy": "policy",
}
_OF_A_PROVIDER = {
    "provider_key_env": "api_key_env",
    "provider_model": "models",
    "upstream": "upstream",
}


def main(argv: list[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    logging.basicConfig(format="vllm-audit: %(message)s")
    return run_command("vllm-audit", partial(_run, args))


def _run(args: argparse.Namespace, out: TextIO) -> int:
    config = _config(args)
    if args.command in ("check", "calibrate"):
        return importlib.import_module(f"{__name__}.saved").run(args, config, out)
    # Late, or `--help` and each process that `check` starts would load SQLAlchemy.
    from vllm_audit.checking.background import first_line
    from vllm_audit.store.database import DatabaseDown

    name = _MODULES.get(args.command, args.command)
    run = importlib.import_module(f"{__name__}.{name}").run
    try:
        with redirect_stdout(out):
            return asyncio.run(run(args, config))
    except DatabaseDown as error:
        raise CommandError(
            f"The database cannot be used: {first_line(error)}"
        ) from None


def _config(args: argparse.Namespace) -> Config:
    given = {name: value for name, value in vars(args).items() if value is not None}
    options: dict[str, Any] = {n: given[n] for n in Config.model_fields.keys() & given}
    options["providers"] = _providers(given)
    if args.validator:
        key = "VLLM_API_KEY" if os.environ.get("VLLM_API_KEY") else None
        options["validators"] = [{"url": u, "api_key_env": key} for u in args.validator]
    if has_reference := given.keys() & {"reference", "baseline"}:
        options["references"] = [_reference(given)]
    options["suspects"] = _suspects(given)
    config = load_config(args.config, options)
    # These judge the records that carry their own reference.
    has_policy = args.command in ("validator", "calibrate") and not config.references
    spared = {"policy"} if has_policy or args.command in ("check", "tap") else set()
    if not has_reference and (lone := _OF_A_REFERENCE.keys() & given.keys() - spared):
        raise CommandError(f"--{min(lone).replace('_', '-')} needs --reference.")
    if args.command in ("dismiss", "export"):  # They need no key.
        return config
    uses_providers = args.command in ("serve", "probe")
    providers = config.providers.values() if uses_providers else ()
    scorers = *config.references, *config.suspects.values()
    for endpoint in *config.validators, *scorers, *providers:
        secret(endpoint.api_key_env)  # A missing key is found now, not in a request.
    for name in args.provider if uses_providers else ():
        if name.partition("=")[0] not in config.providers:
            raise CommandError("--provider must be NAME=URL, or a name in --config.")
    return config


def _reference(given: dict[str, Any]) -> dict[str, Any]:
    own = {key: given[name] for name, key in _OF_A_REFERENCE.items() if name in given}
    own |= {name: given[name] for name in ("model", "timeout") if name in given}
    if os.environ.get(REFERENCE_KEY_VARIABLE):
        own.setdefault("api_key_env", REFERENCE_KEY_VARIABLE)
    return {"url": given.get("reference", ""), "baseline": given.get("baseline"), **own}


def _providers(given: dict[str, Any]) -> dict[str, Any]:
    pairs = [text.partition("=") for text in given["provider"]]
    if len({name for name, _, _ in pairs}) < len(pairs):
        raise CommandError("Each --provider needs a name of its own.")
    providers: dict[str, Any] = {name: {"url": url} for name, _, url in pairs if url}
    for option, key in _OF_A_PROVIDER.items():
        for name, _, value in (text.partition("=") for text in given.get(option, ())):
            if not value or not (name in providers or "config" in given):
                flag = option.replace("_", "-")
                raise CommandError(
                    f"--{flag} must be a provider's name, `=` and a value."
                )
            own = {value: given.get("model", "")} if key == "models" else value
            providers.setdefault(name, {})[key] = own
    return providers


def _suspects(given: dict[str, Any]) -> dict[str, Any]:
    pairs = [text.partition("=") for text in given.get("suspect", ())]
    if not all(url for _, _, url in pairs):
        raise CommandError("--suspect must be NAME=URL.")
    if len({name for name, _, _ in pairs}) < len(pairs):
        raise CommandError("Each --suspect needs a name of its own.")
    if pairs and given["command"] == "calibrate":
        raise CommandError("A lineup needs no calibration, so leave --suspect out.")
    if (key := given.get("suspect_key_env")) and not pairs:
        raise CommandError("--suspect-key-env needs --suspect.")
    own = {"api_key_env": key} if key else {}
    return {name: {"url": url, **own} for name, _, url in pairs}
