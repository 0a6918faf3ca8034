# SPDX-License-Identifier: Apache-2.0
"""`vllm validate calibrate`: a policy from honest answers, tested on some kept back."""

import argparse
import math
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any, TextIO

import pydantic

from vllm.entrypoints.cli.validate.client import Client
from vllm.entrypoints.cli.validate.exits import CommandError, Exit
from vllm.entrypoints.cli.validate.files import check_output
from vllm.entrypoints.cli.validate.listing import outcome_line
from vllm.entrypoints.cli.validate.outcomes import Checked, check_on_server
from vllm.entrypoints.cli.validate.progress import Progress
from vllm.entrypoints.cli.validate.records import Failure, Place, read_records
from vllm.entrypoints.cli.validate.terminal import counted, json_line, printable, table
from vllm.entrypoints.openai.validation_sampling import Verdict
from vllm.validation.distance.evidence import judge
from vllm.validation.distance.policy import DEFAULT_POLICY, Policy, fit_policy
from vllm.validation.distance.pool import Pool, counted_report
from vllm.validation.result import PositionScores
from vllm.validation.wire.request import DISTANCE, REPLAY

Sample = tuple[Place, PositionScores]


def run(args: argparse.Namespace, out: TextIO) -> Exit:
    path = check_output(args.output, args.files)
    name = args.name or path.stem
    _check_options(name, args)
    samples, counts = _collect(args)
    held_count = math.ceil(round(len(samples) * args.held_out, 9))
    held_out, fitted = samples[:held_count], samples[held_count:]
    try:
        policy = fit_policy(
            [scores for _, scores in fitted],
            name=name,
            false_fraud_bound=args.false_fraud_bound,
            margin=args.margin,
        )
    except ValueError as error:
        raise CommandError(
            f"No policy written: {error}. Of {counted(len(samples), 'usable answer')}, "
            f"{held_count} are held out."
        ) from None
    policy.save(path)

    summary: dict[str, Any] = {
        "object": "calibration",
        "output": args.output,
        "policy": policy.model_dump(mode="json"),
        "fitted": len(fitted),
        **{key: counts[key] for key in ("skipped", "repeated", "flagged_by_server")},
        "held_out": _false_alarms(held_out, policy),
    }
    lines = [json_line(summary)] if args.json else map(printable, _as_lines(summary))
    print(*lines, sep="\n", file=out)
    alarms = summary["held_out"]
    return Exit.FRAUD if alarms[Verdict.FRAUD] or alarms["pool_is_fraud"] else Exit.OK


def _check_options(name: str, args: argparse.Namespace) -> None:
    """Before any prefill is spent."""
    if args.margin < 1:
        raise CommandError("--margin must be at least 1.")
    options = {"name": name, "false_fraud_bound": args.false_fraud_bound}
    try:
        Policy.model_validate(DEFAULT_POLICY.model_dump() | options)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        option = str(problem["loc"][0]).replace("_", "-")
        raise CommandError(f"--{option}: {problem['msg']}.") from None


def _collect(args: argparse.Namespace) -> tuple[list[Sample], Counter[str]]:
    """Each distinct answer's scores, in an order that is random but repeatable."""
    by_seed: dict[str, Sample] = {}
    counts: Counter[str] = Counter()
    options = {"stages": [REPLAY, DISTANCE], "per_position": True}
    records = read_records(args.files)
    outcomes = check_on_server(records, Client(args), args.concurrency, options)
    with closing(outcomes), Progress(args.files) as progress:
        for outcome in outcomes:
            progress.advance(outcome)
            if isinstance(outcome, Failure) and outcome.stops_run:
                raise CommandError(f"No policy written. {outcome.detail}")
            if not (
                isinstance(outcome, Checked)
                and (report := counted_report(outcome.result))
                and (scores := report.positions)
            ):
                counts["skipped"] += 1
                progress.print(f"Skipped {outcome_line(outcome)}", sys.stderr)
            elif (seed := outcome.record.case.request.base_seed) in by_seed:
                counts["repeated"] += 1  # Or it could be both fitted and held out.
            else:
                # These stay: the server's policy may be what is wrong.
                is_flagged = report.verdict is not Verdict.HONEST
                counts["flagged_by_server"] += is_flagged
                by_seed[seed] = outcome.record.place, scores
    return [by_seed[seed] for seed in sorted(by_seed)], counts


def _false_alarms(held_out: list[Sample], policy: Policy) -> dict[str, Any]:
    judged = [(place, judge(scores, policy)) for place, scores in held_out]
    verdicts = Counter(judgement.verdict for _, judgement in judged)
    pool = Pool(policy.false_fraud_bound).extend(j.log10_evidence for _, j in judged)
    return {
        "answers": len(held_out),
        **{verdict: verdicts[verdict] for verdict in Verdict},
        "log10_evidence": pool.log10_evidence,
        "pool_is_fraud": pool.is_fraud,
        "false_alarms": [
            {"file": place.file, "line": place.line, "verdict": judgement.verdict}
            for place, judgement in judged
            if judgement.verdict is not Verdict.HONEST
        ],
    }


def _as_lines(summary: dict[str, Any]) -> Iterator[str]:
    policy, held = summary["policy"], summary["held_out"]
    yield (
        f"Wrote policy {policy['name']!r} to {summary['output']}, fitted to "
        f"{counted(summary['fitted'], 'answer')} ({summary['skipped']} skipped, "
        f"{summary['repeated']} repeated)."
    )
    yield ""
    rows: list[list[object]] = [["score", "floor", "clip", "honest mean", "built-in"]]
    for bet, built_in in zip(policy["bets"], DEFAULT_POLICY.bets, strict=True):
        numbers = bet["floor"], bet["clip"], bet["honest_mean"], built_in.honest_mean
        name = bet["score"] + ", by uncertainty" * bet["by_uncertainty"]
        rows.append([name, *(f"{number:.3g}" for number in numbers)])
    yield from table(rows, "<>>>>")
    yield ""
    yield (
        f"False alarms on {counted(held['answers'], 'held-out answer')}: "
        f"{held['fraud']} fraud, {held['inconclusive']} inconclusive; "
        f"pooled log10 evidence {held['log10_evidence']:+.2f}."
    )
    for alarm in held["false_alarms"]:
        yield f"  {alarm['file']}:{alarm['line']}: {alarm['verdict']}"
    if flagged := summary["flagged_by_server"]:
        yield (
            f"The server's current policy flags {counted(flagged, 'answer')} used "
            "here. Make sure that they are honest, or the new policy lets a cheat pass."
        )
    if held["fraud"] or held["pool_is_fraud"]:
        yield "Do not use this policy: raise --margin or add more varied answers."
    else:
        yield f"Serve with VLLM_VALIDATION_POLICY={summary['output']} to use it."
