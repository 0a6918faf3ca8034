# SPDX-License-Identifier: Apache-2.0
"""`check`: a verdict for each saved answer, and for each executor."""

import argparse
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from typing import Any, TextIO

from vllm_verify.cli.check import listing
from vllm_verify.cli.check.report import Report, ShowReplay
from vllm_verify.cli.check.tally import OFFLINE_NOTE, Tally
from vllm_verify.cli.exits import CommandError, Exit, Interrupted
from vllm_verify.cli.files import check_output
from vllm_verify.cli.interrupts import Interrupts
from vllm_verify.cli.outcomes import Outcome, Validate, check_on_server, outcome_of
from vllm_verify.cli.processes import Task, check_on_processes
from vllm_verify.cli.progress import Progress
from vllm_verify.cli.retrying import OwnJudge, Retrying
from vllm_verify.cli.terminal import complain, discard_output
from vllm_verify.policies.built_in import load_policy
from vllm_verify.policies.chosen import as_choice, read_choice
from vllm_verify.policies.policy import Policy
from vllm_verify.saved.records import NO_RECORDED_LOGPROBS, find_records
from vllm_verify.verdicts import Draw
from vllm_verify.wire.request import Job


def run(
    args: argparse.Namespace,
    out: TextIO,
    kind: type[Job] = Job,
    validate_offline: Validate | None = None,
    show_replay: ShowReplay | None = None,
    own_judge: OwnJudge | None = None,
    recorded_policy: Policy | None = None,
    has_reference: bool = False,
) -> Exit:
    """With no --url, `validate_offline` runs Stage 1, or `own_judge` judges in full.
    With `recorded_policy` there is no server at all, and each record has its own
    reference. With `has_reference`, none that a record brings is believed."""
    offline = validate_offline if args.url is None else None
    given = {"draw": args.draw, "model": args.model, "sampler": args.sampler}
    given["policy"], given["trusts_policy"] = named_policy(args), args.trust_policy
    given["stages"] = [stage] if (stage := getattr(args, "stages", None)) else None
    found = find_records(args.files, args.request, kind, **given)
    records = (read() for read in found)
    threshold = args.similarity_threshold if args.similarity else None
    if offline and args.draw not in (None, Draw.CONTRACT):
        raise CommandError(f"--draw {args.draw} needs --url, to check the model.")
    for name in "sampler", "policy", "similarity":
        if offline and getattr(args, name):
            raise CommandError(f"--{name} needs --url, to check the model.")
    if getattr(args, "defaults", None) and not recorded_policy:
        raise CommandError("--defaults is for records that carry their own replay.")
    with ExitStack() as stack:
        report = _start_report(args, show_replay)
        if report:
            stack.callback(report.close)
        outcomes: Generator[Outcome, None, None]
        if offline:
            server, outcomes = None, (outcome_of(each, offline) for each in records)
        elif recorded_policy:
            task = Task(recorded_policy, threshold, report is not None, args.defaults)
            server = "the recorded replays"
            outcomes = check_on_processes(found, task, args.processes)
        else:
            client = stack.enter_context(closing(Retrying(args, own_judge)))
            options: dict[str, Any] = {"per_position": True} if report else {}
            options |= NO_RECORDED_LOGPROBS if has_reference else {}
            server = client.address
            outcomes = check_on_server(
                records, client, args.concurrency, options, threshold
            )
        tally = Tally(args, server is None, is_fleet=recorded_policy is not None)
        stack.callback(tally.close)
        interrupts = Interrupts(stack)

        try:
            with closing(outcomes):
                _list(interrupts.allowed_between(outcomes), tally, report, args, out)
        except Interrupted as interrupt:
            tally.stop("it was interrupted", interrupt.status)
        except BrokenPipeError:
            tally.stop("its output was closed", Exit.BROKEN_PIPE)
        except OSError as error:
            tally.stop(f"a write failed ({error})")
        except Exception:
            tally.stop("it crashed", Exit.CRASH)
            if tally.verdicts:
                _conclude(tally, report, server, args, out)
            raise
        _conclude(tally, report, server, args, out)
        return tally.exit_status()


def named_policy(args: argparse.Namespace) -> Policy | None:
    try:
        policy = load_policy(args.policy) if args.policy else None
        if policy and args.url:
            read_choice(as_choice(policy))  # Or the server would refuse each record.
    except ValueError as error:
        raise CommandError(str(error)) from None
    return policy


def _list(
    outcomes: Iterator[Outcome],
    tally: Tally,
    report: Report | None,
    args: argparse.Namespace,
    out: TextIO,
) -> None:
    with Progress() as progress:
        for index, outcome in enumerate(outcomes):
            tally.add(outcome)
            progress.update()
            if report:
                report.add(outcome)
            if index == 0 and tally.offline and not args.json:
                progress.print(OFFLINE_NOTE, out)
            if line := listing.line_to_print(outcome, args):
                progress.print(line, out)


def _conclude(
    tally: Tally,
    report: Report | None,
    server: str | None,
    args: argparse.Namespace,
    out: TextIO,
) -> None:
    """Write the report and the summary. If one fails, the other is still written."""
    tally.redraw_lines()
    if report:
        try:
            report.write(tally, args.files, server)
        except OSError as error:
            tally.failures.append(f"The report was not written: {error}.")
            complain(tally.failures[-1])
    lines = listing.summary_to_print(tally, args)
    try:
        print(*lines, sep="\n", file=out, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        discard_output(out)
        tally.failures.append(f"The output was not written: {error}.")
        for line in [tally.failures[-1], *filter(None, lines)]:
            complain(line)


def _start_report(args: argparse.Namespace, show: ShowReplay | None) -> Report | None:
    if args.report is None:
        return None
    # `--report *.jsonl` must not overwrite the first log.
    if not args.report.lower().endswith((".html", ".htm")):
        raise CommandError(f"--report needs a name that ends in .html: {args.report}")
    return Report(check_output(args.report, args.files), args.report_limit, show)
