# SPDX-License-Identifier: Apache-2.0
"""`vllm validate`. Every `vllm` command imports this, so the work is loaded late."""

import argparse
import importlib
import sys
from typing import Any, TextIO

from vllm.entrypoints.cli.types import CLISubcommand
from vllm.entrypoints.cli.validate.arguments import DESCRIPTION, add_commands
from vllm_verify.cli import run_command
from vllm_verify.cli.exits import Exit


class ValidateSubcommand(CLISubcommand):
    """The `validate` subcommand for the vLLM CLI."""

    name = "validate"

    @staticmethod
    def cmd(args: argparse.Namespace) -> None:
        sys.exit(_run(args))

    def subparser_init(self, subparsers: argparse._SubParsersAction) -> Any:
        parser = subparsers.add_parser(
            self.name, help=DESCRIPTION, description=DESCRIPTION
        )
        add_commands(parser)
        return parser


def cmd_init() -> list[CLISubcommand]:
    return [ValidateSubcommand()]


def main(argv: list[str]) -> int:
    """Run `vllm validate` on the arguments after it, and return the exit status."""
    parser = argparse.ArgumentParser(prog="vllm validate", description=DESCRIPTION)
    add_commands(parser)
    try:
        args = parser.parse_args(argv)
    except SystemExit as stop:
        return Exit.WRONG_CALL if stop.code else Exit.OK
    return _run(args)


def _run(args: argparse.Namespace) -> int:
    def run(out: TextIO) -> int:
        commands = importlib.import_module(f"{__name__}.commands")
        return commands.COMMANDS[args.validate_command](args, out)

    return run_command("vllm validate", run)
