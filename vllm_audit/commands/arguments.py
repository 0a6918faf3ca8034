# SPDX-License-Identifier: Apache-2.0
"""The options of `vllm-audit`."""

import argparse
import os
from pathlib import Path

from vllm_audit import __version__
from vllm_audit.config.routers import check_standing_name
from vllm_audit.config.settings import DAILY_BUDGET, PROBE_BUDGET, Config
from vllm_audit.standing.spot_costs import LIMITS
from vllm_verify.cli import arguments as shared
from vllm_verify.cli.arguments import Options, count
from vllm_verify.client import check_url

KEY_VARIABLE = "VLLM_AUDIT_KEY"
REFERENCE_KEY_VARIABLE = "VLLM_AUDIT_REFERENCE_KEY"
SUMMARY_PATH = "/vllm-audit/summary"
_MODEL = "Name the model in requests. The default is the one that the reference lists"
_NO_LOGPROBS = "Ask providers for text alone, and not for logprobs too"
_EXITS = """The exit status is 0 if all providers are ok, 1 if any is a fraud, 2 after
a wrong call or bad input, and 3 otherwise."""
_REFERENCE = """A reference is a server that you trust to run the real model. Answers
are compared with what it computes, so it sees their prompts."""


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
        text = "Read settings from this file. Options take precedence over it"
        add.value("--config FILE.toml", text, Path)
        return add

    def plain(name: str, text: str, epilog: str = "") -> Options:
        add = base(name, text, epilog)
        _add_reference(Options(add.parser.add_argument_group("reference", _REFERENCE)))
        return add

    def command(name: str, text: str, epilog: str = "") -> Options:
        return _add_common(plain(name, text, epilog))

    text = "Relay your app's requests, check some answers, and show the results."
    add = command("serve", text)
    _add_address(add, 8400)
    add.value("--model NAME", _MODEL)
    _add_setting(add, "--sample-rate SHARE", float, "Check this share of the answers")
    _add_off(add, "--no-logprobs", _NO_LOGPROBS)
    text = f"Send providers no short test requests. By default these cost {LIMITS}"
    _add_off(add, "--no-spot-checks", text.replace("%", "%%"))

    add = command("work", "Check the answers that `serve` has queued in a database.")
    add.value("--model NAME", _MODEL)

    text = "Compare providers with a reference, a baseline, or each other."
    _add_probe(command("probe", text, _EXITS))

    add = plain("baseline", "Save a reference's answers, to probe without it later.")
    add.value("--model NAME", _MODEL)
    add.value("--output FILE.json", "Write the baseline to this file", required=True)
    add.value("--count N", "Keep the answers to N generated prompts", count, 200)
    text = "Use your own prompts instead, as JSON Lines that each have `messages`"
    add.value("--prompts FILE", text)

    add = command("import", "Add saved answers to the database and check them.", _EXITS)
    shared.add_records(add)
    add.value("--model NAME", _MODEL)

    def action(name: str, text: str) -> Options:
        add = base(name, text)
        text = "Name the provider"
        add.value("--provider NAME", text, _name, dest="name", required=True)
        _add_db(add)
        return add

    add = action("export", "Write the evidence on a provider as a zip, to send to it.")
    add.value("--output FILE.zip", "Write the zip to this file", required=True)
    text = "Export the dismissed ledger with this number, instead of the current one"
    add.value("--ledger N", text, count)
    text = "Export only the prompts that this tool wrote, and no text of your users"
    add.switch("--own-prompts", text)

    add = action("dismiss", "Set aside a provider's ledger of evidence and start anew.")
    add.value("--note TEXT", "Say why. It is kept with the old ledger", required=True)
    add.switch("--judge-again", "Queue its stored answers to be judged again")
    text = "With --judge-again, also queue those of earlier ledgers, from number N on"
    add.value("--ledger N", text, count)

    add = plain("validator", "Serve /validate, with a reference in place of a GPU.")
    _add_address(add, 8500)
    shared.add_precision(add)
    add.value("--model NAME", _MODEL)
    _add_setting(add, "--concurrency N", int, "Judge N answers at a time")

    without = "Without one, this command judges them itself"
    text = "Give a verdict on each saved answer, or check a zip from `export`."
    add = plain("check", text, shared.CHECK_EXITS)
    shared.add_check(add)
    shared.add_replays(add, os.cpu_count() or 1)
    shared.add_server(add, without)

    add = plain("calibrate", shared.CALIBRATE, shared.CALIBRATE_EXITS)
    shared.add_calibrate(add)
    shared.add_server(add, without)

    text = "Relay a Gonka validator's requests to its ML node, and judge the answers."
    epilog = f"While it runs, GET {SUMMARY_PATH} shows each executor's state."
    _add_tap(base("tap", text, epilog))
    return parser


def _add_probe(add: Options) -> None:
    text = "Ask for this model. The default is the reference's, or the first one listed"
    add.value("--model NAME", text)
    text = "Buy at most this many output tokens from each provider"
    add.value("--budget TOKENS", text, int, PROBE_BUDGET)
    add.repeated("--provider-model NAME=MODEL", "Give a provider's name for the model")
    _add_off(add, "--no-logprobs", _NO_LOGPROBS)
    add.switch("--json", "Print JSON, as /api/providers does, instead of text")
    add.value("--report FILE", "Also write a report to this .md or .html file", Path)
    add.value("--junit FILE", "Also write JUnit XML, in which only ok passes", Path)


def _add_address(add: Options, port: int) -> None:
    text = f"Listen on this address. Any but loopback needs a key in ${KEY_VARIABLE}"
    add.value("--host HOST", text, str, "127.0.0.1")
    add.value("--port PORT", "Listen on this port", shared.port, port)


def _add_reference(add: Options) -> None:
    add.value("--reference URL", "Use the reference at this base URL")
    add.value("--baseline FILE", "Use a file from `baseline` instead of a reference")
    text = f"Read its key from this variable. The default is {REFERENCE_KEY_VARIABLE}"
    add.value("--reference-key-env VAR", text)
    text = "Give its name for the model. The default is that of --model"
    add.value("--reference-model NAME", text)
    text = f"""Send it at most this many a day. The default is {DAILY_BUDGET:,} for
    `serve` and `work`, and no limit for other commands"""
    add.value("--reference-budget TOKENS", text, count)
    text = """Tokenize with this Hugging Face model, folder or server URL. The default
    is the reference's /tokenize, and without that only greedy answers are judged"""
    add.value("--tokenizer MODEL", text)
    text = "Also compare answers with this server of a model that may be sold instead"
    add.repeated("--suspect NAME=URL", text)
    add.value("--suspect-key-env VAR", "Read those servers' key from this variable")
    add.value("--policy POLICY", f"{shared.POLICIES} it is `production`")


def _add_common(add: Options) -> Options:
    add.repeated("--provider NAME=URL", "Name a provider and its base URL, with /v1")
    add.repeated("--provider-key-env NAME=VAR", "Read its key from this variable")
    text = "If the provider is a router such as OpenRouter, allow only this upstream"
    add.repeated("--upstream NAME=UPSTREAM", text)
    text = "Have this server of the vLLM fork judge. Its key is $VLLM_API_KEY"
    add.repeated("--validator URL", text)
    _add_db(add)
    _add_setting(add, "--concurrency N", int, "Judge N answers at a time")
    text = "Delete the text of an honest answer after this many hours"
    _add_setting(add, "--keep-honest-hours H", float, text)
    shared.add_precision(add)
    add.value("--webhook URL", "Post each change of a provider's state to this URL")
    return add


def _add_tap(add: Options) -> None:
    add.value("--node URL", "Relay to the ML node at this URL", _node, required=True)
    text = "Listen on this address. Whoever can reach it can use the node"
    add.value("--host HOST", text, str, "127.0.0.1")
    add.value("--port PORT", "Listen on this port", shared.port, 8600)
    add.value("--output FILE", "Append each answer and prompt to FILE, for `check`")
    add.value("--policy POLICY", f"{shared.POLICIES} it is `production`")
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
    text = "Use this database, as sqlite:///FILE or postgresql://HOST/NAME"
    _add_setting(add, "--db URL", str, text)


def _name(text: str) -> str:
    try:
        return check_standing_name(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _add_off(add: Options, flag: str, text: str) -> None:
    """Turns a setting off. Without it, the config decides."""
    own = {"dest": flag.removeprefix("--no-").replace("-", "_"), "default": None}
    add.parser.add_argument(flag, action="store_false", help=f"{text}.", **own)


def _add_setting(add: Options, usage: str, kind: type, text: str) -> None:
    """Its default is the config's, so that a file can set it too."""
    default = Config.model_fields[usage.split()[0][2:].replace("-", "_")].default
    add.value(usage, f"{text}. The default is {default}", kind)
