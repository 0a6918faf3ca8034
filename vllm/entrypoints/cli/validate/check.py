# SPDX-License-Identifier: Apache-2.0
"""`vllm validate check`: a verdict for each saved answer, and for each executor."""

import argparse
from contextlib import ExitStack, closing
from typing import TextIO

from vllm.entrypoints.cli.validate import listing
from vllm.entrypoints.cli.validate.client import Client
from vllm.entrypoints.cli.validate.exits import CommandError, Exit
from vllm.entrypoints.cli.validate.files import check_output
from vllm.entrypoints.cli.validate.outcomes import (
    Checked,
    check_offline,
    check_on_server,
)
from vllm.entrypoints.cli.validate.progress import Progress
from vllm.entrypoints.cli.validate.records import read_records
from vllm.entrypoints.cli.validate.report import Report
from vllm.entrypoints.cli.validate.tally import Tally
from vllm.entrypoints.cli.validate.terminal import json_line
from vllm.entrypoints.cli.validate.vocabulary import Vocabulary
from vllm.entrypoints.openai.validation_sampling import Verdict


def run(args: argparse.Namespace, out: TextIO) -> Exit:
    records = read_records(args.files, args.request)
    with ExitStack() as stack:
        report = _start_report(args)
        if report:
            stack.callback(report.close)
        if args.url is None:
            server, outcomes = None, check_offline(records)
        else:
            client = Client(args)
            options = {"per_position": True} if report else {}
            server = client.address
            outcomes = check_on_server(records, client, args.concurrency, options)
        tally = Tally(args.false_fraud_bound, offline=server is None)
        stack.callback(tally.close)

        with closing(outcomes), Progress(args.files) as progress:
            for outcome in outcomes:
                tally.add(outcome)
                progress.advance(outcome)
                if report:
                    report.add(outcome)
                verdict = isinstance(outcome, Checked) and outcome.result.verdict
                if args.quiet and verdict is Verdict.HONEST:
                    continue
                if args.json:
                    progress.print(json_line(listing.outcome_json(outcome)), out)
                else:
                    progress.print(listing.outcome_line(outcome), out)

        if args.json:
            print(json_line(listing.summary_json(tally)), file=out)
        else:
            print(*listing.summary_lines(tally), sep="\n", file=out)
        if report:
            report.write(tally, args.files, server)
        return tally.exit_status()


def _start_report(args: argparse.Namespace) -> Report | None:
    if args.report is None:
        if args.tokenizer:
            raise CommandError("--tokenizer is used only by --report.")
        return None
    # `--report *.jsonl` must not overwrite the first log.
    if not args.report.lower().endswith((".html", ".htm")):
        raise CommandError(f"--report needs a name that ends in .html: {args.report}")
    path = check_output(args.report, args.files)
    vocabulary = Vocabulary(args.tokenizer) if args.tokenizer else None
    return Report(path, args.report_limit, vocabulary)
