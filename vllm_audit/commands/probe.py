# SPDX-License-Identifier: Apache-2.0
"""`vllm-audit probe`: compares providers, and prints one table."""

import argparse
import json

from vllm_audit.commands.probe_run import probe_providers
from vllm_audit.config.settings import Config
from vllm_audit.probing.results import ProbeResult, template_for
from vllm_verify.cli.exits import CommandError, Exit
from vllm_verify.cli.files import check_output, replacing
from vllm_verify.display.text import printable


async def run(args: argparse.Namespace, config: Config) -> int:
    inputs = [each.baseline for each in config.references if each.baseline]
    for path in filter(None, (args.report, args.junit)):  # Before anything is bought.
        check_output(str(path), inputs)
    if args.report:
        template_for(args.report)
    names = [text.partition("=")[0] for text in args.provider] or config.providers
    result = await probe_providers(config, [*names], args.model, args.budget)
    as_json = json.dumps({"providers": result.providers})
    print(as_json if args.json else _in_words(result))
    if args.report:
        result.save(args.report)
    if args.junit:
        with replacing(args.junit) as file:
            file.write(result.as_junit())
    return _exit_status(result)


def _in_words(result: ProbeResult) -> str:
    lines = []
    for own in result.providers:
        details = (each["detail"] for each in own["findings"])
        lines += [
            f"{own['name']}: {own['state']}. {own['why']}",
            *(f"  Found: {detail}" for detail in details if detail != own["why"]),
            *[f"  Next: {own['next_step']}"] * (own["state"] != "ok"),
        ]
    return "\n".join([*map(printable, lines), "", result.basis, "", repr(result)])


def _exit_status(result: ProbeResult) -> int:
    states = {own["state"] for own in result.providers}
    if "fraud" in states:
        return Exit.FRAUD
    if all(own.get("problem") for own in result.providers) and states == {"unchecked"}:
        first = result.providers[0]
        raise CommandError(f"{first['name']} could not be checked. {first['problem']}")
    return Exit.OK if states == {"ok"} else Exit.INCONCLUSIVE
