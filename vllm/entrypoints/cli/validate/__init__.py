# SPDX-License-Identifier: Apache-2.0
"""`vllm validate`. Every `vllm` command imports this, so the work is loaded late."""

import argparse
import importlib
import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

from vllm.entrypoints.cli.types import CLISubcommand
from vllm.entrypoints.cli.validate.arguments import DESCRIPTION, add_commands
from vllm.entrypoints.cli.validate.exits import CommandError, Exit, Interrupted
from vllm.entrypoints.cli.validate.terminal import complain, discard_output, printable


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
    try:
        with _reserved_stdout() as out:
            command = importlib.import_module(f"{__name__}.{args.validate_command}")
            status = command.run(args, out)
            out.flush()
            return status
    except BrokenPipeError:
        discard_output(sys.stdout)
        return Exit.BROKEN_PIPE
    except (CommandError, OSError) as error:
        complain(str(error))
        return Exit.WRONG_CALL
    except Interrupted as interrupt:
        return interrupt.status
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except BaseException:
        # Python's own status for this is 1, which here would mean fraud.
        print(printable(traceback.format_exc(), keep="\n"), end="", file=sys.stderr)
        return Exit.CRASH


@contextmanager
def _reserved_stdout() -> Iterator[TextIO]:
    """Yield standard output, and send all else that is written there to stderr."""
    out = sys.stdout
    if hasattr(out, "reconfigure"):
        out.reconfigure(errors="backslashreplace", line_buffering=True)
    handlers = [
        handler
        for handler in logging.getLogger("vllm").handlers
        if isinstance(handler, logging.StreamHandler) and handler.stream is out
    ]
    for handler in handlers:
        handler.setStream(sys.stderr)
    try:
        with redirect_stdout(sys.stderr):
            yield out
    finally:
        for handler in handlers:
            handler.setStream(out)
