# SPDX-License-Identifier: Apache-2.0
"""The options of `vllm-audit`."""

import argparse
from functools import partial
from pathlib import Path
from typing import get_args

from vllm_audit.config import Config, DrawName
from vllm_verify.commands.arguments import FILE_HELP, Options

KEY_VARIABLE = "VLLM_AUDIT_KEY"
_EXITS = "Exit status: 0 ok, 1 fraud, 2 a wrong call or bad input, 3 anything else."


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-audit",
        description="Find out whether providers run the model they sell.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str, epilog: str = "") -> Options:
        own = commands.add_parser(name, help=text, description=text, epilog=epilog)
        return _add_common(Options(own))

    add = command("serve", "Run the gateway, its page and a worker.")
    text = f"Any but loopback needs a key in ${KEY_VARIABLE}"
    add.value("--host HOST", text, str, "127.0.0.1")
    add.value("--port PORT", "The port", int, 8400)
    _add_setting(add, "--sample-rate SHARE", float, "The share of answers to check")
    _add_no_logprobs(add)

    command("work", "Check the answers that gateways have queued.")

    add = command("probe", "Question one provider until there is a verdict.", _EXITS)
    add.value("--model NAME", "Default: the first that the provider lists")
    add.value("--budget TOKENS", "The most output tokens to buy", int, 20_000)
    _add_no_logprobs(add)

    add = command("import", "Queue saved answers, and check them.", _EXITS)
    add.parser.add_argument("files", nargs="+", metavar="FILE", help=FILE_HELP)
    text = "Default: what each record allows."
    add.parser.add_argument("--draw", choices=get_args(DrawName), help=text)
    return parser


def _add_common(add: Options) -> Options:
    repeated = partial(add.parser.add_argument, action="append")
    add.value("--config FILE.toml", "Settings", Path)
    text = "A name, and its base URL with /v1. It may be repeated."
    repeated("--provider", default=[], metavar="NAME=URL", help=text)
    text = "A server of the fork, whose key is $VLLM_API_KEY. It may be repeated."
    repeated("--validator", metavar="URL", help=text)
    _add_setting(add, "--db URL", str, "sqlite:///FILE or postgresql://HOST/NAME")
    _add_setting(add, "--concurrency N", int, "Validations in flight")
    _add_setting(add, "--keep-honest-hours H", float, "How long honest texts are kept")
    add.value("--webhook URL", "Gets each change of state")
    return add


def _add_no_logprobs(add: Options) -> None:
    text = "Do not ask providers for logprobs."
    add.parser.add_argument(
        "--no-logprobs", dest="logprobs", action="store_false", default=None, help=text
    )


def _add_setting(add: Options, usage: str, kind: type, text: str) -> None:
    """Its default is the config's, so that a file can set it too."""
    default = Config.model_fields[usage.split()[0][2:].replace("-", "_")].default
    add.value(usage, f"{text} (default: {default})", kind)
