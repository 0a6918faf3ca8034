# SPDX-License-Identifier: Apache-2.0
"""The options of `vllm-audit`."""

import argparse
import os
from pathlib import Path

from vllm_audit import __version__
from vllm_audit.config.routers import check_standing_name
from vllm_audit.config.settings import PROBE_BUDGET, Config
from vllm_audit.standing.spot_costs import LIMITS
from vllm_verify.cli import arguments as shared
from vllm_verify.cli.arguments import Options, count
from vllm_verify.client import check_url

KEY_VARIABLE = "VLLM_AUDIT_KEY"
REFERENCE_KEY_VARIABLE = "VLLM_AUDIT_REFERENCE_KEY"
SUMMARY_PATH = "/vllm-audit/summary"
_MODEL = "The model in requests (default: the one that the reference lists)"
_EXITS = "Exit status: 0 ok, 1 fraud, 2 a wrong call or bad input, 3 anything else."


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-audit",
        description="Find out whether providers run the model they sell.",
    )
    version = f"%(prog)s {__version__}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True)

    def base(name: str, text: str, epilog: str = "") -> Options:
        add = shared.add_command(commands, name, text, epilog)
        add.parser.set_defaults(provider=[], validator=None, reference=None)
        add.value("--config FILE.toml", "Settings", Path)
        return add

    def plain(name: str, text: str, epilog: str = "") -> Options:
        add = base(name, text, epilog)
        _add_reference(Options(add.parser.add_argument_group("reference")))
        return add

    def command(name: str, text: str, epilog: str = "") -> Options:
        return _add_common(plain(name, text, epilog))

    add = command("serve", "Run the gateway, its page and a worker.")
    _add_address(add, 8400)
    add.value("--model NAME", _MODEL)
    _add_setting(add, "--sample-rate SHARE", float, "The share of answers to check")
    _add_no_logprobs(add)
    text = f"Send no greedy requests of our own. They cost {LIMITS}.".replace("%", "%%")
    add.parser.add_argument(
        "--no-spot-checks",
        dest="spot_checks",
        action="store_false",
        default=None,
        help=text,
    )

    add = command("work", "Check the answers that gateways have queued.")
    add.value("--model NAME", _MODEL)

    text = "Compare providers with a reference, a baseline, or each other."
    _add_probe(command("probe", text, _EXITS))

    add = plain("baseline", "Save a reference's answers, to stand in for it.")
    add.value("--model NAME", _MODEL)
    add.value("--output FILE.json", "The file to write", required=True)
    add.value("--count N", "How many prompts of ours to keep", count, 200)
    text = "Your own in their place: JSON Lines, each with `messages`"
    add.value("--prompts FILE", text)

    add = command("import", "Queue saved answers, and check them.", _EXITS)
    shared.add_records(add, "what each record allows")
    add.value("--model NAME", _MODEL)

    def action(name: str, text: str) -> Options:
        add = base(name, text)
        add.parser.add_argument("--provider", dest="name", required=True, type=_name)
        _add_db(add)
        return add

    add = action("export", "Write the case against a provider as a zip, to send to it.")
    add.value("--output FILE.zip", "The file to write", required=True)
    add.value("--ledger N", "A dismissed one, in place of the present one", count)
    add.switch(
        "--own-prompts", "Only spot checks and probes, and no text of your users."
    )

    add = action("dismiss", "Start a new ledger for a provider, and keep the old one.")
    add.value("--note TEXT", "Why", required=True)
    add.switch("--judge-again", "Queue the answers that are kept, for the new ledger.")
    add.value("--ledger N", "Queue those of earlier ledgers too, from N on", count)

    add = plain("validator", "Serve /validate, with a reference in place of a GPU.")
    _add_address(add, 8500)
    shared.add_precision(add)
    add.value("--model NAME", _MODEL)
    _add_setting(add, "--concurrency N", int, "Validations in flight")

    without = "Without one, they are judged in this process"
    text = "Give a verdict on each saved answer, or repeat the finding of a bundle."
    add = plain("check", text, shared.CHECK_EXITS)
    shared.add_check(add)
    shared.add_replays(add, os.cpu_count() or 1)
    shared.add_server(add, without)

    add = plain("calibrate", "Fit a policy to honest answers.")
    shared.add_calibrate(add)
    shared.add_server(add, without)

    text = "Relay a validator's requests to its ML node, and judge each replay."
    _add_tap(base("tap", text, f"While it runs, {SUMMARY_PATH} has the ledgers."))
    return parser


def _add_probe(add: Options) -> None:
    add.value("--model NAME", "Default: the one that each provider lists")
    text = "The most output tokens to buy from each provider"
    add.value("--budget TOKENS", text, int, PROBE_BUDGET)
    add.repeated("--provider-model NAME=MODEL", "A provider's own name for the model")
    _add_no_logprobs(add)
    add.switch("--json", "Print the providers as /api/providers does.")
    add.value("--report FILE", "Also write a report, as .md or .html", Path)
    add.value("--junit FILE", "Also write a test for each provider", Path)


def _add_address(add: Options, port: int) -> None:
    text = f"Any but loopback needs a key in ${KEY_VARIABLE}"
    add.value("--host HOST", text, str, "127.0.0.1")
    add.value("--port PORT", "The port", int, port)


def _add_reference(add: Options) -> None:
    text = "The base URL of a trusted server of the real model. It sees the prompts"
    add.value("--reference URL", text)
    add.value("--baseline FILE", "A reference's saved answers, in its place")
    text = f"The variable that holds its key (default: {REFERENCE_KEY_VARIABLE})"
    add.value("--reference-key-env VAR", text)
    text = "Its name for the model, if not that of --model"
    add.value("--reference-model NAME", text)
    add.value("--reference-budget TOKENS", "The most to send it in a day", count)
    add.value("--tokenizer MODEL", "A name, folder or URL, if it has no /tokenize")
    text = "A server of a model that may be sold in its place"
    add.repeated("--suspect NAME=URL", text)
    add.value("--suspect-key-env VAR", "The variable that holds the key of those")
    text = (
        "Your promise of less noise, for `fraud`: `default` or a file from `calibrate`"
    )
    add.value("--policy POLICY", text)


def _add_common(add: Options) -> Options:
    add.repeated("--provider NAME=URL", "A name, and its base URL with /v1")
    add.repeated("--provider-key-env NAME=VAR", "The variable that holds its key")
    add.repeated("--upstream NAME=UPSTREAM", "The only one that a router may use")
    add.repeated("--validator URL", "A server of the fork, whose key is $VLLM_API_KEY")
    _add_db(add)
    _add_setting(add, "--concurrency N", int, "Validations in flight")
    _add_setting(add, "--keep-honest-hours H", float, "How long honest texts are kept")
    shared.add_precision(add)
    add.value("--webhook URL", "Gets each change of state")
    return add


def _add_tap(add: Options) -> None:
    add.value("--node URL", "The ML node's address", _node, required=True)
    add.value("--host HOST", "Whoever can reach it can use the node", str, "127.0.0.1")
    add.value("--port PORT", "The port", shared.port, 8600)
    add.value("--output FILE", "Append each replay, prompt included, for `check`")
    add.value("--policy POLICY", "`production`, `default` or a file from `calibrate`")
    shared.add_sampler(add)
    shared.add_ledger(add)
    shared.add_replays(add, 1)


def _node(text: str) -> str:
    """Requests bring their own path."""
    try:
        return check_url(text).rstrip("/").removesuffix("/v1")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _add_db(add: Options) -> None:
    _add_setting(add, "--db URL", str, "sqlite:///FILE or postgresql://HOST/NAME")


def _name(text: str) -> str:
    try:
        return check_standing_name(text)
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
