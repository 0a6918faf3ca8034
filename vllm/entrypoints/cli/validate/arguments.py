# SPDX-License-Identifier: Apache-2.0
"""The options of `vllm validate`."""

import argparse

from vllm_verify.cli import arguments as shared
from vllm_verify.cli.arguments import add_command, count, whole

DESCRIPTION = "Check that saved answers were really sampled from the model."
_TOKENIZER = "Show tokens as text, not ids. Give a model or a tokenizer.json"


def add_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="validate_command", required=True)

    text = "Give a verdict on each answer."
    add = add_command(commands, "check", text, shared.CHECK_EXITS)
    shared.add_check(add)
    add.value("--policy POLICY", f"{shared.POLICIES} it is the record's or server's")
    add.value("--tokenizer MODEL", _TOKENIZER)
    text = """Call an answer honest if its tokens follow from the logprobs that it
    reports. By default the model and the text must be checked too"""
    add.value("--stages", text, choices=["replay"])
    shared.add_server(add, "Without one, the model and the text are not checked")

    text = "Show how one token of an answer was drawn. It needs no model or server."
    add = add_command(commands, "explain", text)
    add.parser.add_argument("file", metavar="FILE", help=shared.FILE_HELP)
    add.value("--line N", "Choose the record that starts on this line", count)
    add.value("--inference-id ID", "Choose the record with this id")
    text = "Show this choice, counted from 0. The default is the worst"
    add.value("--choice N", text, whole)
    text = "Show this token, counted from 0. The default is the first that fails, or 0"
    add.value("--position N", text, whole)
    shared.add_request(add)
    add.switch("--json", "Print JSON instead of text")
    add.value("--tokenizer MODEL", _TOKENIZER)

    add = add_command(commands, "calibrate", shared.CALIBRATE, shared.CALIBRATE_EXITS)
    shared.add_calibrate(add)
    shared.add_server(add, "It is required unless you give --pairs")
