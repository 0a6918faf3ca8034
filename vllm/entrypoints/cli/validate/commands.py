# SPDX-License-Identifier: Apache-2.0
"""The shared commands, with Stage 1, which only the fork has."""

import argparse
from functools import partial
from typing import Any, TextIO

from vllm.entrypoints.cli.validate import explain
from vllm.entrypoints.cli.validate.replaying.shading import show_replay
from vllm.entrypoints.cli.validate.replaying.vocabulary import TokenTexts
from vllm.validation import replay
from vllm.validation.cases import ContractJob
from vllm_verify.cli import calibrate, check
from vllm_verify.cli.exits import CommandError, Exit
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import CheckFailed, Reason, Verdict
from vllm_verify.wire.request import REPLAY

_NEEDS_A_SERVER = "Stage 1 passed. To check the model and the text, give --url."


def run_check(args: argparse.Namespace, out: TextIO) -> Exit:
    if args.tokenizer and args.report is None:
        raise CommandError("--tokenizer is used only by --report.")
    show = partial(show_replay, TokenTexts(args.tokenizer) if args.tokenizer else None)
    return check.run(args, out, ContractJob, _validate_here, show)


def _validate_here(body: dict[str, Any]) -> ValidationResponse:
    """Stage 1 alone passes an answer only for one who has asked for no more."""
    result = replay.validate_offline(body)
    if set(body.get("stages") or ()) != {REPLAY}:
        for each in result, *(result.choices or ()):
            if each.verdict is Verdict.HONEST:
                with each.concluding():
                    raise CheckFailed(Reason.DISTANCE_UNAVAILABLE, _NEEDS_A_SERVER)
    return result


run_calibrate = partial(calibrate.run, kind=ContractJob)
COMMANDS = {"check": run_check, "explain": explain.run, "calibrate": run_calibrate}
