# SPDX-License-Identifier: Apache-2.0
"""The shared commands, with Stage 1, which only the fork has."""

import argparse
from functools import partial
from typing import TextIO

from vllm.entrypoints.cli.validate import explain
from vllm.entrypoints.cli.validate.replaying.shading import show_replay
from vllm.entrypoints.cli.validate.replaying.vocabulary import TokenTexts
from vllm.validation import replay
from vllm.validation.cases import ContractJob
from vllm_verify.cli import calibrate, check
from vllm_verify.cli.exits import CommandError, Exit


def run_check(args: argparse.Namespace, out: TextIO) -> Exit:
    if args.tokenizer and args.report is None:
        raise CommandError("--tokenizer is used only by --report.")
    show = partial(show_replay, TokenTexts(args.tokenizer) if args.tokenizer else None)
    return check.run(args, out, ContractJob, replay.validate_offline, show)


run_calibrate = partial(calibrate.run, kind=ContractJob)
COMMANDS = {"check": run_check, "explain": explain.run, "calibrate": run_calibrate}
