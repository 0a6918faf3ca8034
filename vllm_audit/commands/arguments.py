# SPDX-License-Identifier: Apache-2.0
"""The options of `vllm-audit`."""

import argparse
from pathlib import Path
from typing import get_args

from vllm_audit.config import Config, DrawName

KEY_VARIABLE = "VLLM_AUDIT_KEY"
_EXITS = "Exit status: 0 ok, 1 fraud, 2 a wrong call or bad input, 3 anything else."


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-audit",
        description="Find out whether providers run the model they sell.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str, epilog: str = "") -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=text, description=text, epilog=epilog)
        _add_common(own)
        return own

    serve = command("serve", "Run the gateway, its page and a worker.")
    serve.add_argument(
        "--host",
        default="127.0.0.1",
        help=f"Any but loopback needs a key in ${KEY_VARIABLE} (default: %(default)s).",
    )
    serve.add_argument("--port", type=int, default=8400, help="Default: %(default)s.")
    _add_setting(serve, "--sample-rate", float, "The share of answers to check")

    command("work", "Check the answers that gateways have queued.")

    probe = command("probe", "Question one provider until there is a verdict.", _EXITS)
    probe.add_argument("--model", help="Default: the first that the provider lists.")
    probe.add_argument(
        "--budget",
        type=int,
        default=20_000,
        metavar="TOKENS",
        help="The most output tokens to buy (default: %(default)s).",
    )

    importing = command("import", "Queue saved answers, and check them.", _EXITS)
    importing.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="{request, response} records as JSON or JSON Lines, plain or gzip.",
    )
    importing.add_argument(
        "--draw", choices=get_args(DrawName), help="Default: what each record allows."
    )
    return parser


def _add_common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="Settings.")
    parser.add_argument(
        "--provider",
        action="append",
        default=[],
        metavar="NAME=URL",
        help="A name, and its base URL with /v1. It may be repeated.",
    )
    parser.add_argument(
        "--validator",
        action="append",
        metavar="URL",
        help="A server of the fork, whose key is $VLLM_API_KEY. It may be repeated.",
    )
    _add_setting(parser, "--db", str, "sqlite:///FILE or postgresql://HOST/NAME")
    _add_setting(parser, "--concurrency", int, "Validations in flight")
    _add_setting(parser, "--keep-honest-hours", float, "How long honest texts are kept")
    parser.add_argument("--webhook", metavar="URL", help="Gets each change of state.")


def _add_setting(
    parser: argparse.ArgumentParser, flag: str, kind: type, text: str
) -> None:
    default = Config.model_fields[flag[2:].replace("-", "_")].default
    parser.add_argument(flag, type=kind, help=f"{text} (default: {default}).")
