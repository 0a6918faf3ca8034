# SPDX-License-Identifier: Apache-2.0
"""The options of `vllm validate`."""

import argparse

from vllm_verify.commands import arguments as shared

DESCRIPTION = "Check saved answers of a verifiable-inference executor."


def add_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="validate_command", required=True)

    def command(name: str, text: str, epilog: str = "") -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, epilog=epilog)

    shared.add_check(
        command("check", "Give a verdict on each answer.", shared.CHECK_EXITS)
    )
    _add_explain(command("explain", "Show how one position's token is drawn."))
    shared.add_calibrate(
        command("calibrate", "Fit a Stage 2 policy to honest answers.")
    )


def _add_explain(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=shared.FILE_HELP)
    parser.add_argument(
        "--line",
        type=shared.count,
        metavar="N",
        help="The record that starts on this line.",
    )
    parser.add_argument("--inference-id", metavar="ID", help="The record with this id.")
    parser.add_argument(
        "--choice",
        type=shared.whole,
        metavar="N",
        help="Counted from 0 (default: the one with the worst verdict).",
    )
    parser.add_argument(
        "--position",
        type=shared.whole,
        metavar="N",
        help="Counted from 0 (default: the position that fails, or else 0).",
    )
    shared.add_request(parser)
    shared.add_json(parser)
    shared.add_tokenizer(parser)
