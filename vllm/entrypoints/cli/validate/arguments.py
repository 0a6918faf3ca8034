# SPDX-License-Identifier: Apache-2.0
"""The options of `vllm validate`."""

import argparse

from vllm_verify.cli import arguments as shared
from vllm_verify.cli.arguments import Options, count, whole

DESCRIPTION = "Check saved answers of a verifiable-inference executor."
_TOKENIZER = "Show token ids as text: a model's name or folder, or a tokenizer.json"


def add_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="validate_command", required=True)

    def command(name: str, text: str, epilog: str = "") -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, epilog=epilog)

    check = command("check", "Give a verdict on each answer.", shared.CHECK_EXITS)
    shared.add_check(check)
    text = "`default`, `production` or a file, in place of the server's or a record's"
    Options(check).value("--policy POLICY", text)
    Options(check).value("--tokenizer MODEL", _TOKENIZER)
    shared.add_server(check, "Without one, only Stage 1 runs")

    add = Options(command("explain", "Show how one position's token is drawn."))
    add.parser.add_argument("file", metavar="FILE", help=shared.FILE_HELP)
    add.value("--line N", "The record that starts on this line", count)
    add.value("--inference-id ID", "The record with this id")
    add.value("--choice N", "From 0 (default: the one with the worst verdict)", whole)
    add.value("--position N", "From 0 (default: the one that fails, or else 0)", whole)
    shared.add_request(add)
    add.switch("--json", "Print JSON Lines.")
    add.value("--tokenizer MODEL", _TOKENIZER)

    calibrate = command("calibrate", "Fit a Stage 2 policy to honest answers.")
    shared.add_calibrate(calibrate)
    shared.add_server(calibrate, "Needed unless --pairs is given")
