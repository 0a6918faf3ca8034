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

CHECK_EXITS = (
    "Exit status: 1 for any fraud; else 2 for a wrong call or a record that could not "
    "be checked; else 3 for any inconclusive, or an executor with no artifacts that "
    "has not earned ok; else 0."
)
FILE_HELP = (
    "{request, response} records: JSON or JSON Lines, plain or gzip; - is stdin."
)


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
        self.parser.add_argument(flag, action="store_true", help=text)

    def value(
        self, usage: str, text: str, kind: Any = str, default: Any = None, **more: Any
    ) -> None:
        """`usage` is such as `--timeout SECONDS`."""
        flag, name = usage.split()
        text += " (default: %(default)s)." if default else "."
        more |= {"metavar": name, "type": kind, "default": default, "help": text}
        self.parser.add_argument(flag, **more)

    def repeated(self, usage: str, text: str) -> None:
        self.value(usage, f"{text}. It may be repeated", default=[], action="append")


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
    text = "The model's sampling defaults, or its generation_config.json, for replays"
    add.value("--defaults JSON", text, _sampling_defaults)
    add.value("--processes N", "How many judge replays", count, processes)


def add_ledger(add: Options) -> None:
    add.switch("--json", "Print JSON Lines.")
    add.switch("--quiet", "Print no line for an honest answer.")
    text = "The chance that its ledger ever flags an honest executor"
    add.value("--false-fraud-bound P", text, _fraction, 1e-6)
    text = "The share of answers that may be inconclusive, validator's faults aside"
    add.value("--allowed-unverifiable SHARE", text, _fraction, 0.05)
    text = "An executor known to be honest, as the measure of the others"
    add.repeated("--trusted EXECUTOR", text)
    add_precision(add)


def add_check(add: Options) -> None:
    _add_options_of_both(add)
    add_request(add)
    add_ledger(add)
    add.switch("--trust-policy", "Take a file's policy, even if stricter than ours.")
    add.switch("--similarity", "Also show Gonka's similarity beside each verdict.")
    text = "What Gonka's similarity must exceed"
    add.value("--similarity-threshold SCORE", text, _fraction, 0.9)
    add.value("--report FILE.html", "Also write a self-contained page")
    add.value("--report-limit N", "Answers of each verdict that it lists", whole, 500)


def add_precision(add: Options) -> None:
    text = "The bits that were bought. With 8, more error is honest (default: 16)."
    add.parser.add_argument("--precision", type=int, choices=(16, 8), help=text)


def add_calibrate(add: Options) -> None:
    _add_options_of_both(add)
    add.switch("--json", "Print JSON Lines.")
    add.value("--output POLICY.json", "The policy to write", required=True)
    add.value("--name NAME", "The policy's name in verdicts, if not the output's stem")
    text = "The share of answers kept back to count false alarms"
    add.value("--held-out SHARE", text, _fraction, 0.3)
    add.repeated("--cheat FILE", "Answers of a known cheat, to try the policy on")
    text = "The most that the policy may need to catch a cheat"
    add.value("--within TOKENS", text, count, 10_000)
    text = "What the honest noise is multiplied by, at least 1"
    add.value("--margin FACTOR", text, _positive, 1.5)
    text = "Each FILE holds {executor, validator} top logprobs, so no server is needed."
    add.switch("--pairs", text)
    text = "The chance that an honest answer is called fraud"
    add.value("--false-fraud-bound P", text, _fraction, 1e-6)


def add_request(add: Options) -> None:
    text = "The request, when FILE holds only the response (JSON or raw events)"
    add.value("--request REQUEST.json", text)


def add_records(add: Options, default_draw: str) -> None:
    """The files, and how their answers were drawn."""
    add.parser.add_argument("files", nargs="+", metavar="FILE", help=FILE_HELP)
    add.parser.add_argument(
        "--draw",
        choices=list(map(str, Draw)),
        help="How the executor picked its tokens: by the contract, by stock vLLM's "
        f"seeded draw, or by any exact sampler (default: {default_draw}).",
    )
    add_sampler(add)


def add_sampler(add: Options) -> None:
    add.parser.add_argument(
        "--sampler",
        choices=SAMPLERS,
        help="Your promise that the executor has this seeded draw of stock vLLM, with "
        "the request's settings. An answer that does not follow it is then fraud.",
    )


def add_server(command: Options, without: str) -> None:
    add = Options(command.parser.add_argument_group("validating server"))
    add.value("--url URL", f"Its address, such as http://localhost:8000. {without}")
    add.value("--api-key KEY", "Default: $VLLM_API_KEY")
    add.value("--concurrency N", "Requests in flight", count, 8)
    add.value("--timeout SECONDS", "How long to wait for one verdict", _positive, 600)
    add.value("--retry-for SECONDS", "How long to retry a busy server", whole, 300)


def _add_options_of_both(add: Options) -> None:
    add_records(add, "the record's, or the strongest that the judge can check")
    add.value("--model NAME", "The server's name for it, if the requests have another")
