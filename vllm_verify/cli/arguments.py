# SPDX-License-Identifier: Apache-2.0
"""The options of `check` and `calibrate`."""

import argparse
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm_verify.samplers import SAMPLERS

CHECK_EXITS = (
    "Exit status: 0 all honest; 1 any fraud; else 2 for a wrong call or a record "
    "that could not be checked; else 3 for any inconclusive."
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


class Options(NamedTuple):
    parser: Any

    def switch(self, flag: str, text: str) -> None:
        self.parser.add_argument(flag, action="store_true", help=text)

    def value(
        self, usage: str, text: str, kind: Any = str, default: Any = None
    ) -> None:
        """`usage` is such as `--timeout SECONDS`."""
        flag, name = usage.split()
        text += "." if default is None else " (default: %(default)s)."
        self.parser.add_argument(
            flag, metavar=name, type=kind, default=default, help=text
        )


def add_check(parser: argparse.ArgumentParser) -> None:
    add = _add_records(parser)
    add_request(add)
    add.switch("--quiet", "Print no line for an honest answer.")
    text = "The chance that its ledger ever flags an honest executor"
    add.value("--false-fraud-bound P", text, _fraction, 1e-6)
    text = "The share of answers that may be inconclusive, validator's faults aside"
    add.value("--allowed-unverifiable SHARE", text, _fraction, 0.05)
    text = "An executor known to be honest, as the control of a lineup. Put it first."
    parser.add_argument(
        "--trusted", action="append", default=[], metavar="EXECUTOR", help=text
    )
    add.switch("--similarity", "Also show Gonka's similarity beside each verdict.")
    text = "What Gonka's similarity must exceed"
    add.value("--similarity-threshold SCORE", text, _fraction, 0.9)
    add.value("--report FILE.html", "Also write a self-contained page")
    add.value("--report-limit N", "Answers of each verdict that it lists", whole, 500)


def add_calibrate(parser: argparse.ArgumentParser) -> None:
    add = _add_records(parser)
    text = "The policy to write."
    parser.add_argument("--output", required=True, metavar="POLICY.json", help=text)
    add.value("--name NAME", "The policy's name in verdicts, if not the output's stem")
    text = "The share of answers kept back to count false alarms"
    add.value("--held-out SHARE", text, _fraction, 0.3)
    text = "Answers of a known cheat, to try the policy on. It may be repeated."
    parser.add_argument(
        "--cheat", action="append", default=[], metavar="FILE", help=text
    )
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


def add_sampler(add: Options) -> None:
    add.parser.add_argument(
        "--sampler",
        choices=SAMPLERS,
        help="Your promise that the executor has this seeded draw of stock vLLM, with "
        "the request's settings. An answer that does not follow it is then fraud.",
    )


def add_server(parser: argparse.ArgumentParser, without: str) -> None:
    add = Options(parser.add_argument_group("validating server"))
    add.value("--url URL", f"Its address, such as http://localhost:8000. {without}")
    add.value("--api-key KEY", "Default: $VLLM_API_KEY")
    add.value("--concurrency N", "Requests in flight", count, 8)
    add.value("--timeout SECONDS", "How long to wait for one verdict", _positive, 600)
    add.value("--retry-for SECONDS", "How long to retry a busy server", whole, 300)


def _add_records(parser: argparse.ArgumentParser) -> Options:
    parser.add_argument("files", nargs="+", metavar="FILE", help=FILE_HELP)
    parser.add_argument(
        "--draw",
        choices=("contract", "vllm", "any"),
        help="How the executor picked its tokens: by the contract, by stock vLLM's "
        "seeded draw, or by any exact sampler (default: the record's, or contract).",
    )
    add = Options(parser)
    add_sampler(add)
    add.value("--model NAME", "The server's name for it, if the requests have another")
    add.switch("--json", "Print JSON Lines.")
    return add
