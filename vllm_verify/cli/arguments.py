# SPDX-License-Identifier: Apache-2.0
"""The options of `check` and `calibrate`."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from vllm_verify.samplers import SAMPLERS
from vllm_verify.verdicts import Draw
from vllm_verify.wire.request import SAMPLING_FIELDS, read_request

CHECK_EXITS = """An executor is the server that wrote an answer, and an artifact is its
record of how it picked each token. The exit status is 1 if there is any fraud.
Otherwise it is 2 after a wrong call or a record that could not be checked, and 3 if an
answer is inconclusive, an executor is flagged, or one that sent no artifacts has not
been shown to be ok. It is 0 if none of that holds."""
CALIBRATE = "Measure the error of honest answers, and write a policy that allows it."
CALIBRATE_EXITS = """A policy says how much error an answer may have before it counts as
fraud. The exit status is 0 if the policy passed its tests, 1 if it may convict honest
executors, 2 if none was written, and 3 if it is not shown to catch a cheat."""
FILE_HELP = """A file of {request, response} records, as JSON or JSON Lines. It may be
compressed with gzip. Give - to read standard input."""
POLICIES = """Set how much error an answer may have before it counts as fraud. Give
`production`, which allows for quantised models and mixed hardware, the path of a file
from `calibrate`, or the stricter policy that is named `default`, which is safe only if
both sides run a dense model in 16 bits or more. Without this option"""


def _number(kind: type, low: float, high: float, wanted: str) -> Callable[[str], float]:
    """A parser for numbers strictly between two limits."""

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low < value < high:
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return value

    return parse


_fraction = _number(float, 0, 1, "a number between 0 and 1")
_positive = _number(float, 0, 1e9, "a number above 0")
count = _number(int, 0, math.inf, "a whole number above 0")
whole = _number(int, -1, math.inf, "a whole number")
port = _number(int, -1, 2**16, "a port")


class Options(NamedTuple):
    parser: Any

    def switch(self, flag: str, text: str) -> None:
        self.parser.add_argument(flag, action="store_true", help=f"{text}.")

    def value(
        self, usage: str, text: str, kind: Any = str, default: Any = None, **more: Any
    ) -> None:
        """`usage` is such as `--timeout SECONDS`, or a flag that has `choices`."""
        flag, _, name = usage.partition(" ")
        text += ". The default is %(default)s." if default else "."
        more |= {"metavar": name or None, "type": kind, "default": default}
        self.parser.add_argument(flag, help=text, **more)

    def repeated(self, usage: str, text: str) -> None:
        self.value(usage, f"{text}. You may repeat this", default=[], action="append")


def add_command(commands: Any, name: str, text: str, epilog: str = "") -> Options:
    parser = commands.add_parser(name, help=text, description=text, epilog=epilog)
    return Options(parser)


def _sampling_defaults(text: str) -> dict[str, float]:
    try:
        data = text if text.lstrip().startswith("{") else Path(text).read_bytes()
        given = read_request(json.loads(data), Draw.ANY).sampling
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {error}") from None
    if not given:
        raise argparse.ArgumentTypeError(f"{text!r} sets none of {(*SAMPLING_FIELDS,)}")
    return {name: off for name, (off, _, _) in SAMPLING_FIELDS.items()} | given


def add_replays(add: Options, processes: int) -> None:
    """For records that carry their own reference."""
    text = """Give the model's sampling defaults, as JSON or as the path of its
    generation_config.json, for records that carry the real model's logprobs. By
    default they are estimated from those logprobs"""
    add.value("--defaults JSON", text, _sampling_defaults)
    add.value("--processes N", "Judge such records on N processes", count, processes)


def add_ledger(add: Options) -> None:
    add.switch("--json", "Print JSON Lines instead of text")
    add.switch("--quiet", "Print no line for an honest answer")
    text = "Limit the chance that an honest executor is ever called a fraud"
    add.value("--false-fraud-bound P", text, _fraction, 1e-6)
    text = "Flag an executor if it makes more than this share of answers inconclusive"
    add.value("--allowed-unverifiable SHARE", text, _fraction, 0.05)
    text = "Name an executor that you know is honest, to compare the others with"
    add.repeated("--trusted EXECUTOR", text)
    add_precision(add)


def add_check(add: Options) -> None:
    _add_options_of_both(add)
    add_request(add)
    add_ledger(add)
    text = "Use a file's own policy even if it is stricter than every built-in one"
    add.switch("--trust-policy", text)
    add.switch("--similarity", "Also show Gonka's similarity score for each answer")
    text = "Set the similarity above which Gonka would pass an answer"
    add.value("--similarity-threshold SCORE", text, _fraction, 0.9)
    add.value("--report FILE.html", "Also write the results as one HTML page")
    text = "List at most N answers of each verdict on that page"
    add.value("--report-limit N", text, whole, 500)


def add_precision(add: Options) -> None:
    text = "Say how many bits you bought. 8 allows more error than the default, 16"
    add.value("--precision", text, int, choices=(16, 8))


def add_calibrate(add: Options) -> None:
    _add_options_of_both(add)
    add.switch("--json", "Print JSON instead of text")
    add.value("--output POLICY.json", "Write the policy to this file", required=True)
    add.value("--name NAME", "Name the policy. By default it is named after its file")
    text = "Keep this share of the answers out of the fit, to test the policy on"
    add.value("--held-out SHARE", text, _fraction, 0.3)
    add.repeated("--cheat FILE", "Test the policy on the answers of a known cheat")
    text = "Require the policy to catch a cheat within this many tokens"
    add.value("--within TOKENS", text, count, 10_000)
    text = "Allow this many times the error that was measured. It must be at least 1"
    add.value("--margin FACTOR", text, _positive, 1.5)
    text = "Read {executor, validator} pairs of top logprobs, which need no server"
    add.switch("--pairs", text)
    text = "Limit the chance that the policy calls one honest answer fraud"
    add.value("--false-fraud-bound P", text, _fraction, 1e-6)


def add_request(add: Options) -> None:
    text = "Read the request from here, if FILE has only a response or its raw events"
    add.value("--request REQUEST.json", text)


def add_records(add: Options) -> None:
    """The files, and how their answers were drawn."""
    add.parser.add_argument("files", nargs="+", metavar="FILE", help=FILE_HELP)
    text = """Say how the tokens were picked: by the fork's deterministic `contract`,
    from a seed as stock `vllm` does, or by `any` exact sampler. The default is what the
    record says, or else the strictest that can be checked"""
    add.value("--draw", text, choices=list(map(str, Draw)))
    add_sampler(add)


def add_sampler(add: Options) -> None:
    text = """Promise that the executor runs this sampler of stock vLLM with the
    request's seed and settings, so that an answer which does not follow it is fraud. By
    default all are tried, and to follow none is not fraud"""
    add.value("--sampler", text, choices=SAMPLERS)


def add_server(command: Options, without: str) -> None:
    add = Options(command.parser.add_argument_group("validating server"))
    text = "Have the answers judged by this server, such as http://localhost:8000"
    add.value("--url URL", f"{text}. {without}")
    add.value("--api-key KEY", "Send it this key. The default is $VLLM_API_KEY")
    add.value("--concurrency N", "Have N answers judged at a time", count, 8)
    add.value("--timeout SECONDS", "Wait this long for one verdict", _positive, 600)
    add.value("--retry-for SECONDS", "Retry a busy server for this long", whole, 300)


def _add_options_of_both(add: Options) -> None:
    add_records(add)
    text = "Give the server's name for the model. The default is each request's"
    add.value("--model NAME", text)
