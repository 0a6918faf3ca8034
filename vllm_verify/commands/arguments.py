# SPDX-License-Identifier: Apache-2.0
"""The options of `check` and `calibrate`."""

import argparse
import math
from collections.abc import Callable

CHECK_EXITS = (
    "Exit status: 0 all honest; 1 any fraud; else 2 for a wrong call or a record "
    "that could not be checked; else 3 for any inconclusive."
)
FILE_HELP = (
    "{request, response} records as JSON or JSON Lines, plain or gzip; "
    "- is standard input."
)


def add_check(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help=FILE_HELP)
    add_request(parser)
    _add_draw(parser)
    add_json(parser)
    parser.add_argument(
        "--quiet", action="store_true", help="Print no line for an honest answer."
    )
    parser.add_argument(
        "--false-fraud-bound",
        type=_fraction,
        default=1e-6,
        metavar="P",
        help="The chance that its ledger ever flags an honest executor "
        "(default: %(default)s).",
    )
    parser.add_argument(
        "--allowed-unverifiable",
        type=_fraction,
        default=0.05,
        metavar="SHARE",
        help="The share of an executor's answers that may be inconclusive, not "
        "counting the validator's faults (default: %(default)s).",
    )
    parser.add_argument(
        "--similarity",
        action="store_true",
        help="Also replay each answer, and show Gonka's similarity beside the verdict.",
    )
    parser.add_argument(
        "--similarity-threshold",
        type=_fraction,
        default=0.9,
        metavar="SCORE",
        help="What Gonka's similarity must exceed (default: %(default)s).",
    )
    parser.add_argument(
        "--report", metavar="FILE.html", help="Also write a self-contained page."
    )
    parser.add_argument(
        "--report-limit",
        type=whole,
        default=500,
        metavar="N",
        help="Answers of each verdict that the page lists (default: %(default)s).",
    )
    add_tokenizer(parser)
    _add_server(parser, "Without one, only Stage 1 runs.")


def add_calibrate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help=FILE_HELP)
    parser.add_argument(
        "--output", required=True, metavar="POLICY.json", help="The policy to write."
    )
    parser.add_argument(
        "--name", help="The policy's name in verdicts (default: the output's stem)."
    )
    parser.add_argument(
        "--held-out",
        type=_fraction,
        default=0.3,
        metavar="SHARE",
        help="The share of answers kept back to count false alarms "
        "(default: %(default)s).",
    )
    parser.add_argument(
        "--margin",
        type=_positive,
        default=1.5,
        help="What the honest noise is multiplied by, at least 1 "
        "(default: %(default)s).",
    )
    parser.add_argument(
        "--pairs",
        action="store_true",
        help="Each FILE holds {executor, validator} records of top logprobs. "
        "No server is needed.",
    )
    parser.add_argument(
        "--format",
        type=int,
        choices=(1, 2),
        default=2,
        help="1 is for validators that know no other (default: %(default)s).",
    )
    parser.add_argument(
        "--false-fraud-bound",
        type=_fraction,
        default=1e-6,
        metavar="P",
        help="The chance that an honest answer is called fraud (default: %(default)s).",
    )
    _add_draw(parser)
    add_json(parser)
    _add_server(parser, "Needed unless --pairs is given.")


def add_request(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--request",
        metavar="REQUEST.json",
        help="The request, when FILE holds only the response (JSON or raw events).",
    )


def _add_draw(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--draw",
        choices=("contract", "vllm", "any"),
        help="How the executor picked its tokens: by the contract, by stock vLLM's "
        "seeded draw, or by any exact sampler (default: the record's, or contract).",
    )
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="The server's name for the model, if the requests have another.",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print JSON Lines.")


def add_tokenizer(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tokenizer",
        metavar="MODEL",
        help="Show token ids as text: a model's name or folder, or a tokenizer.json.",
    )


def _add_server(parser: argparse.ArgumentParser, without: str) -> None:
    group = parser.add_argument_group("validating server")
    group.add_argument(
        "--url",
        help=f"Its address, such as http://localhost:8000. {without}",
    )
    group.add_argument("--api-key", metavar="KEY", help="Default: $VLLM_API_KEY.")
    group.add_argument(
        "--concurrency",
        type=count,
        default=8,
        metavar="N",
        help="Requests in flight (default: %(default)s).",
    )
    group.add_argument(
        "--timeout",
        type=_positive,
        default=600,
        metavar="SECONDS",
        help="How long to wait for one verdict (default: %(default)s).",
    )
    group.add_argument(
        "--retry-for",
        type=whole,
        default=300,
        metavar="SECONDS",
        help="How long to retry a busy server (default: %(default)s).",
    )


def _number(
    kind: type, lowest: float, highest: float, wanted: str
) -> Callable[[str], float]:
    """A parser for numbers strictly between two limits."""

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not lowest < value < highest:
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return value

    return parse


_fraction = _number(float, 0, 1, "a number between 0 and 1")
_positive = _number(float, 0, 1e9, "a number above 0")
count = _number(int, 0, math.inf, "a whole number above 0")
whole = _number(int, -1, math.inf, "a whole number")
