# SPDX-License-Identifier: Apache-2.0
"""Gathers the answers that `calibrate` learns from, or tries its policy on."""

import argparse
import hashlib
import sys
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable
from contextlib import closing
from typing import NamedTuple

from vllm_verify.cli.check.listing import outcome_line
from vllm_verify.cli.exits import CommandError
from vllm_verify.cli.outcomes import Checked, check_on_server
from vllm_verify.cli.progress import Progress
from vllm_verify.cli.retrying import Retrying
from vllm_verify.display.text import printable
from vllm_verify.evidence.pool import counted_report
from vllm_verify.result import ValidationResponse
from vllm_verify.saved.executors import Executor
from vllm_verify.saved.pairs import read_pair
from vllm_verify.saved.records import Failure, Place, Record, read_objects, read_records
from vllm_verify.scores.arrays import ScoreArrays, Scored
from vllm_verify.verdicts import Draw, Verdict
from vllm_verify.wire.encoding import encode_body
from vllm_verify.wire.request import DISTANCE, REPLAY, Job

_OPTIONS = {"stages": [REPLAY, DISTANCE], "per_position": False, "policy": None}


class ScoredAnswer(NamedTuple):
    place: Place
    executor: Executor
    key: str
    """Equal for answers that may be alike, which are never both fitted and held out."""
    scores: Scored
    precision_bits: int | None = None
    body: bytes | None = None
    """Of a bare answer, compressed. Its scores leave out some bets, such as that on the
    seed, so only a validator can judge it under another policy."""

    @property
    def tokens(self) -> int:
        return len(self.scores.draw_gap)


def by_executor(samples: list[ScoredAnswer]) -> list[list[ScoredAnswer]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.executor.identity].append(sample)
    return list(groups.values())


def from_server(
    files: list[str],
    counts: Counter[str],
    args: argparse.Namespace,
    kind: type[Job],
    client: Retrying,
) -> list[ScoredAnswer]:
    """Each distinct answer's scores, in an order that is random but repeatable."""
    samples: dict[Hashable, ScoredAnswer] = {}
    options = _OPTIONS | {"per_position": True}
    given = {"draw": args.draw, "model": args.model, "sampler": args.sampler}
    records = read_records(files, None, kind, **given)
    outcomes = check_on_server(records, client, args.concurrency, options)
    with closing(outcomes), Progress() as progress:
        for outcome in outcomes:
            progress.update()
            if isinstance(outcome, Failure) and outcome.stops_run:
                raise CommandError(f"No policy written. {outcome.detail}")
            if not (
                isinstance(outcome, Checked)
                and (report := counted_report(first_choice(outcome.result)))
                and (scores := report.positions)
            ):
                counts["skipped"] += 1
                progress.print(f"Skipped {outcome_line(outcome)}", sys.stderr)
                continue
            # A fleet may be sent the same requests, and each node has its own noise.
            record = outcome.record
            identity = record.job.request.base_seed, record.executor.identity
            if identity in samples:
                counts["repeated"] += 1
            else:
                # These stay: the server's policy may be what is wrong.
                counts["flagged_by_server"] += report.verdict is not Verdict.HONEST
                samples[identity] = _sample(record, scores)
    return sorted(samples.values(), key=lambda sample: (sample.key, sample.executor))


def _sample(record: Record, scores: Scored) -> ScoredAnswer:
    job, body = record.job, None
    if job.draw is not Draw.CONTRACT:
        body = zlib.compress(encode_body(record.body | _OPTIONS), 1)
    seed, bits = job.request.base_seed, job.precision_bits()
    return ScoredAnswer(record.place, record.executor, seed, scores, bits, body)


def first_choice(result: ValidationResponse) -> ValidationResponse:
    return result.choices[0] if result.choices else result


def from_pairs(files: list[str], counts: Counter[str]) -> list[ScoredAnswer]:
    """The same, with only the scores that need no draw."""
    by_content: dict[str, ScoredAnswer] = {}
    for pair in read_objects(files, read_pair):
        if isinstance(pair, Failure):
            counts["skipped"] += 1
            print(printable(f"Skipped {outcome_line(pair)}"), file=sys.stderr)
            continue
        place, errors, uncertainty, executor = pair
        key = hashlib.sha256(errors.tobytes() + uncertainty.tobytes()).hexdigest()
        counts["repeated"] += key in by_content
        blank = ScoreArrays.blank(len(errors))
        scores = blank._replace(logprob_error=errors, uncertainty=uncertainty)
        by_content.setdefault(key, ScoredAnswer(place, executor, key, scores))
    return [by_content[key] for key in sorted(by_content)]
