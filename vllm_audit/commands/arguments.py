# SPDX-License-Identifier: Apache-2.0
"""The options of `vllm-audit`."""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import get_args

from vllm_audit.config.settings import Config, DrawName, check_name
from vllm_verify.cli import arguments as shared
from vllm_verify.cli.arguments import FILE_HELP, Options

KEY_VARIABLE = "VLLM_AUDIT_KEY"
REFERENCE_KEY_VARIABLE = "VLLM_AUDIT_REFERENCE_KEY"
_MODEL = "The model in requests (default: the one that the reference lists)"
_EXITS = "Exit status: 0 ok, 1 fraud, 2 a wrong call or bad input, 3 anything else."


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-audit",
        description="Find out whether providers run the model they sell.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def plain(name: str, text: str, epilog: str = "") -> Options:
        own = commands.add_parser(name, help=text, description=text, epilog=epilog)
        own.set_defaults(provider=[], validator=None)
        Options(own).value("--config FILE.toml", "Settings", Path)
        _add_reference(Options(own.add_argument_group("reference")))
        return Options(own)

    def command(name: str, text: str, epilog: str = "") -> Options:
        return _add_common(plain(name, text, epilog))

    add = command("serve", "Run the gateway, its page and a worker.")
    _add_address(add, 8400)
    add.value("--model NAME", _MODEL)
    _add_setting(add, "--sample-rate SHARE", float, "The share of answers to check")
    _add_no_logprobs(add)

    add = command("work", "Check the answers that gateways have queued.")
    add.value("--model NAME", _MODEL)

    add = command("probe", "Question one provider until there is a verdict.", _EXITS)
    add.value("--model NAME", "Default: the first that the provider lists")
    add.value("--budget TOKENS", "The most output tokens to buy", int, 20_000)
    _add_no_logprobs(add)

    add = command("import", "Queue saved answers, and check them.", _EXITS)
    add.parser.add_argument("files", nargs="+", metavar="FILE", help=FILE_HELP)
    text = "Default: what each record allows."
    add.parser.add_argument("--draw", choices=get_args(DrawName), help=text)
    shared.add_sampler(add)
    add.value("--model NAME", _MODEL)

    def action(name: str, text: str) -> Options:
        own = commands.add_parser(name, help=text, description=text)
        own.set_defaults(provider=[], validator=None, reference=None)
        own.add_argument("--provider", dest="name", required=True, type=_name)
        Options(own).value("--config FILE.toml", "Settings", Path)
        _add_db(Options(own))
        return Options(own)

    add = action("export", "Write the case against a provider as a zip, to send to it.")
    text = "It will hold prompts."
    add.parser.add_argument("--output", required=True, metavar="FILE.zip", help=text)
    add.value(
        "--ledger N", "A dismissed one, in place of the present one", shared.count
    )

    add = action("dismiss", "Start a new ledger for a provider, and keep the old one.")
    add.parser.add_argument("--note", required=True, metavar="TEXT", help="Why.")
    add.switch("--judge-again", "Queue the answers that are kept, for the new ledger.")
    add.value(
        "--ledger N", "Queue those of earlier ledgers too, from N on", shared.count
    )

    add = plain("validator", "Serve /validate, with a reference in place of a GPU.")
    _add_address(add, 8500)
    add.value("--model NAME", _MODEL)
    _add_setting(add, "--concurrency N", int, "Validations in flight")

    without = "Without one, they are judged in this process"
    text = "Give a verdict on each saved answer, or repeat the finding of a bundle."
    add = plain("check", text, shared.CHECK_EXITS)
    shared.add_check(add.parser)
    text = "How many judge records that carry their own reference (default: the CPUs)."
    add.parser.add_argument(
        "--processes",
        metavar="N",
        type=shared.count,
        default=os.cpu_count() or 1,
        help=text,
    )
    shared.add_server(add.parser, without)

    add = plain("calibrate", "Fit a policy to honest answers.")
    shared.add_calibrate(add.parser)
    shared.add_server(add.parser, without)
    return parser


def _add_address(add: Options, port: int) -> None:
    text = f"Any but loopback needs a key in ${KEY_VARIABLE}"
    add.value("--host HOST", text, str, "127.0.0.1")
    add.value("--port PORT", "The port", int, port)


def _add_reference(add: Options) -> None:
    text = "The base URL of a trusted server of the real model. It sees the prompts"
    add.value("--reference URL", text)
    text = f"The variable that holds its key (default: {REFERENCE_KEY_VARIABLE})"
    add.value("--reference-key-env VAR", text)
    add.value(
        "--reference-model NAME", "Its name for the model, if not that of --model"
    )
    add.value("--reference-budget TOKENS", "The most to send it in a day", shared.count)
    add.value("--tokenizer MODEL", "A name or a folder. Needed if it has no /tokenize")
    text = "A server of a model that may be sold in its place. It may be repeated."
    add.parser.add_argument("--suspect", action="append", metavar="NAME=URL", help=text)
    add.value("--suspect-key-env VAR", "The variable that holds the key of those")
    text = "`default`, `production` or a file from `calibrate` (default: production)"
    add.value("--policy POLICY", text)


def _add_common(add: Options) -> Options:
    repeated = partial(add.parser.add_argument, action="append")
    text = "A name, and its base URL with /v1. It may be repeated."
    repeated("--provider", default=[], metavar="NAME=URL", help=text)
    text = "A server of the fork, whose key is $VLLM_API_KEY. It may be repeated."
    repeated("--validator", metavar="URL", help=text)
    _add_db(add)
    _add_setting(add, "--concurrency N", int, "Validations in flight")
    _add_setting(add, "--keep-honest-hours H", float, "How long honest texts are kept")
    add.value("--webhook URL", "Gets each change of state")
    return add


def _add_db(add: Options) -> None:
    _add_setting(add, "--db URL", str, "sqlite:///FILE or postgresql://HOST/NAME")


def _name(text: str) -> str:
    try:
        return check_name(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _add_no_logprobs(add: Options) -> None:
    text = "Do not ask providers for logprobs."
    add.parser.add_argument(
        "--no-logprobs", dest="logprobs", action="store_false", default=None, help=text
    )


def _add_setting(add: Options, usage: str, kind: type, text: str) -> None:
    """Its default is the config's, so that a file can set it too."""
    default = Config.model_fields[usage.split()[0][2:].replace("-", "_")].default
    add.value(usage, f"{text} (default: {default})", kind)
