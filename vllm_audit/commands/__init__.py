# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit`. Each command is a module, which is loaded only when it is run."""

import argparse
import asyncio
import importlib
import logging
import os
import sys
from typing import Any

from vllm_audit.commands.arguments import make_parser
from vllm_audit.config import Config, ConfigError, load_config, secret
from vllm_audit.repeat import first_line
from vllm_audit.store.database import DatabaseDown
from vllm_verify.rendering.text import printable

WRONG_CALL, INTERRUPTED = 2, 130
_MODULES = {"import": "importing", "work": "serve"}


def main(argv: list[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    logging.basicConfig(format="vllm-audit: %(message)s")
    name = _MODULES.get(args.command, args.command)
    try:
        config = _config(args)
        return asyncio.run(
            importlib.import_module(f"{__name__}.{name}").run(args, config)
        )
    except (ConfigError, OSError) as error:
        message = str(error)
    except DatabaseDown as error:
        message = f"The database cannot be used: {first_line(error)}"
    except KeyboardInterrupt:
        return INTERRUPTED
    print(f"vllm-audit: {printable(message)}", file=sys.stderr)
    return WRONG_CALL


def _config(args: argparse.Namespace) -> Config:
    given = {name: value for name, value in vars(args).items() if value is not None}
    options: dict[str, Any] = {n: given[n] for n in Config.model_fields.keys() & given}
    pairs = (text.partition("=") for text in args.provider)
    options["providers"] = {name: {"url": url} for name, _, url in pairs if url}
    if args.validator:
        key = "VLLM_API_KEY" if os.environ.get("VLLM_API_KEY") else None
        options["validators"] = [{"url": u, "api_key_env": key} for u in args.validator]
    config = load_config(args.config, options)
    uses_providers = args.command in ("serve", "probe")
    providers = config.providers.values() if uses_providers else ()
    for endpoint in *config.validators, *providers:
        secret(endpoint.api_key_env)  # A missing key is found now, not in a request.
    for name in args.provider if uses_providers else ():
        if name.partition("=")[0] not in config.providers:
            raise ConfigError("--provider must be NAME=URL, or a name in --config.")
    return config
