# SPDX-License-Identifier: Apache-2.0
"""The options of `vllm validate`."""

import argparse

from vllm_verify.cli import arguments as shared
from vllm_verify.cli.arguments import add_command, count, whole

DESCRIPTION = "Check saved answers of a verifiable-inference executor."
_TOKENIZER = "Show token ids as text: a model's name or folder, or a tokenizer.json"


def add_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="validate_command", required=True)

    text = "Give a verdict on each answer."
    add = add_command(commands, "check", text, shared.CHECK_EXITS)
    shared.add_check(add)
    text = "`default`, `production` or a file, in place of the server's or a record's"
    add.value("--policy POLICY", text)
    add.value("--tokenizer MODEL", _TOKENIZER)
    text = "Let Stage 1 alone pass an answer. It checks neither model nor text."
    add.parser.add_argument("--stages", choices=["replay"], help=text)
    shared.add_server(add, "Without one, no answer can be honest")

    add = add_command(commands, "explain", "Show how one position's token is drawn.")
    add.parser.add_argument("file", metavar="FILE", help=shared.FILE_HELP)
    add.value("--line N", "The record that starts on this line", count)
    add.value("--inference-id ID", "The record with this id")
    add.value("--choice N", "From 0 (default: the one with the worst verdict)", whole)
    add.value("--position N", "From 0 (default: the one that fails, or else 0)", whole)
    shared.add_request(add)
    add.switch("--json", "Print JSON Lines.")
    add.value("--tokenizer MODEL", _TOKENIZER)

    add = add_command(commands, "calibrate", "Fit a Stage 2 policy to honest answers.")
    shared.add_calibrate(add)
    shared.add_server(add, "Needed unless --pairs is given")
