# SPDX-License-Identifier: Apache-2.0
"""Gathers the honest answers that `calibrate` learns from."""

import argparse
import hashlib
import sys
from collections import Counter
from contextlib import closing
from typing import NamedTuple

import numpy as np

from vllm_verify.commands.check.listing import outcome_line
from vllm_verify.commands.exits import CommandError
from vllm_verify.commands.outcomes import Checked, check_on_server
from vllm_verify.commands.progress import Progress
from vllm_verify.commands.retrying import OwnJudge, Retrying
from vllm_verify.evidence.pool import counted_report
from vllm_verify.rendering.text import printable
from vllm_verify.result import ValidationResponse
from vllm_verify.saved.pairs import Pair, read_pairs
from vllm_verify.saved.records import Failure, Place, read_records
from vllm_verify.scores.arrays import ScoreArrays, Scored
from vllm_verify.verdicts import Verdict
from vllm_verify.wire.request import DISTANCE, REPLAY, Case


class Sample(NamedTuple):
    place: Place
    scores: Scored
    precision_bits: int | None = None


def from_server(
    args: argparse.Namespace,
    counts: Counter[str],
    kind: type[Case],
    own_judge: OwnJudge | None = None,
) -> list[Sample]:
    """Each distinct answer's scores, in an order that is random but repeatable."""
    by_seed: dict[str, Sample] = {}
    options = {"stages": [REPLAY, DISTANCE], "per_position": True}
    given = {"draw": args.draw, "model": args.model, "sampler": args.sampler}
    records = read_records(args.files, None, kind, **given)
    client = Retrying(args, own_judge)
    outcomes = check_on_server(records, client, args.concurrency, options)
    with closing(client), closing(outcomes), Progress(args.files) as progress:
        for outcome in outcomes:
            progress.advance(outcome)
            if isinstance(outcome, Failure) and outcome.stops_run:
                raise CommandError(f"No policy written. {outcome.detail}")
            if not (
                isinstance(outcome, Checked)
                and (report := counted_report(_first_choice(outcome.result)))
                and (scores := report.positions)
            ):
                counts["skipped"] += 1
                progress.print(f"Skipped {outcome_line(outcome)}", sys.stderr)
            elif (seed := outcome.record.case.request.base_seed) in by_seed:
                counts["repeated"] += 1  # Or it could be both fitted and held out.
            else:
                # These stay: the server's policy may be what is wrong.
                counts["flagged_by_server"] += report.verdict is not Verdict.HONEST
                bits = outcome.record.case.precision_bits()
                by_seed[seed] = Sample(outcome.record.place, scores, bits)
    return [by_seed[seed] for seed in sorted(by_seed)]


def _first_choice(result: ValidationResponse) -> ValidationResponse:
    return result.choices[0] if result.choices else result


def from_pairs(args: argparse.Namespace, counts: Counter[str]) -> list[Sample]:
    """The same, with only the scores that need no draw."""
    by_content: dict[bytes, Sample] = {}
    for pair in read_pairs(args.files):
        if isinstance(pair, Failure):
            counts["skipped"] += 1
            print(printable(f"Skipped {outcome_line(pair)}"), file=sys.stderr)
        elif (key := _fingerprint(pair)) in by_content:
            counts["repeated"] += 1
        else:
            by_content[key] = Sample(pair.place, _as_scores(pair))
    return [by_content[key] for key in sorted(by_content)]


def _fingerprint(pair: Pair) -> bytes:
    return hashlib.sha256(
        pair.logprob_error.tobytes() + pair.uncertainty.tobytes()
    ).digest()


def _as_scores(pair: Pair) -> ScoreArrays:
    absent = np.full((len(ScoreArrays._fields), len(pair.uncertainty)), np.nan)
    return ScoreArrays(*absent)._replace(
        logprob_error=pair.logprob_error, uncertainty=pair.uncertainty
    )
