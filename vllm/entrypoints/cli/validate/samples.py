# SPDX-License-Identifier: Apache-2.0
"""Gathers the honest answers that `calibrate` learns from."""

import argparse
import hashlib
import sys
from collections import Counter
from contextlib import closing
from typing import NamedTuple

import numpy as np

from vllm.entrypoints.cli.validate.client import Client
from vllm.entrypoints.cli.validate.exits import CommandError
from vllm.entrypoints.cli.validate.listing import outcome_line
from vllm.entrypoints.cli.validate.outcomes import Checked, check_on_server
from vllm.entrypoints.cli.validate.pairs import Pair, read_pairs
from vllm.entrypoints.cli.validate.progress import Progress
from vllm.entrypoints.cli.validate.records import Failure, Place, read_records
from vllm.entrypoints.cli.validate.terminal import printable
from vllm.entrypoints.openai.validation_sampling import Verdict
from vllm.validation.choices import cases_of
from vllm.validation.contracts import Draw
from vllm.validation.distance.pool import counted_report
from vllm.validation.distance.scores import ScoreArrays, Scored
from vllm.validation.result import ValidationResponse
from vllm.validation.wire.answer import read_answer
from vllm.validation.wire.artifact import stated_precision_bits
from vllm.validation.wire.request import DISTANCE, REPLAY, Case


class Sample(NamedTuple):
    place: Place
    scores: Scored
    precision_bits: int | None = None


def from_server(args: argparse.Namespace, counts: Counter[str]) -> list[Sample]:
    """Each distinct answer's scores, in an order that is random but repeatable."""
    by_seed: dict[str, Sample] = {}
    options = {"stages": [REPLAY, DISTANCE], "per_position": True}
    records = read_records(args.files, draw=args.draw, model=args.model)
    outcomes = check_on_server(records, Client(args), args.concurrency, options)
    with closing(outcomes), Progress(args.files) as progress:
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
                bits = _precision_bits(outcome.record.case)
                by_seed[seed] = Sample(outcome.record.place, scores, bits)
    return [by_seed[seed] for seed in sorted(by_seed)]


def _first_choice(result: ValidationResponse) -> ValidationResponse:
    return result.choices[0] if result.choices else result


def _precision_bits(case: Case) -> int | None:
    if case.draw is not Draw.CONTRACT:
        return None
    return stated_precision_bits(read_answer(cases_of(case)[0].response).artifact.setup)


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
