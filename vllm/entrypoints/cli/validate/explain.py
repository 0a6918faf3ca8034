# SPDX-License-Identifier: Apache-2.0
"""`vllm validate explain`: all that decides one position, for an executor's appeal."""

import argparse
import dataclasses
from collections.abc import Iterator
from typing import Any, TextIO

from vllm.entrypoints.cli.validate.replaying.draws import (
    ExplainedDraw,
    ListedToken,
    Replayer,
)
from vllm.entrypoints.cli.validate.replaying.vocabulary import TokenTexts
from vllm.v1.sample.deterministic_utils import TAIL, WEIGHT_SCALE, is_decimal
from vllm.validation.cases import ContractJob
from vllm.validation.replay import validate_offline
from vllm.validation.wire.answer import read_answer
from vllm_verify.cli.check.listing import outcome_json, verdict_text
from vllm_verify.cli.check.tally import EXIT_FOR, OFFLINE_NOTE
from vllm_verify.cli.exits import CommandError, Exit
from vllm_verify.cli.outcomes import Checked, outcome_of
from vllm_verify.cli.terminal import json_line, table
from vllm_verify.display.text import printable
from vllm_verify.result import ValidationResponse
from vllm_verify.saved.records import Failure, Record, read_records
from vllm_verify.saved.text import display_name
from vllm_verify.verdicts import CheckFailed, Draw, Verdict


def run(args: argparse.Namespace, out: TextIO) -> Exit:
    record = _select(args)
    if record.job.draw is not Draw.CONTRACT:
        raise CommandError(
            f"{record.place}: An answer with no artifact has no draw to show. "
            "To see each token's score, run `check` with --url and --report."
        )
    vocabulary = TokenTexts(args.tokenizer) if args.tokenizer else None
    checked = outcome_of(record, validate_offline)
    if not isinstance(checked, Checked):
        raise CommandError(f"{checked.place}: {checked.detail}")
    draws, draw = None, None
    if (args.choice or 0) >= record.job.request.n:
        raise CommandError(f"The answer's choices are 0 to {record.job.request.n - 1}.")
    try:
        job, result = checked.choice(args.choice if checked.result.choices else None)
        draws = Replayer(job.request, read_answer(job.response).artifact)
    except CheckFailed:
        pass  # The verdict says why there is no position to show.
    else:
        draw = draws.explain(_position(args.position, draws, result))

    if args.json:
        print(json_line(_as_json(checked, draws, draw, vocabulary)), file=out)
    else:
        lines = _as_lines(checked, draws, draw, vocabulary)
        print(*map(printable, lines), sep="\n", file=out)
    return EXIT_FOR[checked.result.verdict]


def _select(args: argparse.Namespace) -> Record:
    found: Record | Failure | None = None
    for record in read_records([args.file], args.request, ContractJob):
        line = record.place.line
        if args.line and line and line > args.line:
            break
        if args.line and line not in (args.line, None):
            continue
        if args.inference_id and not (
            isinstance(record, Record)
            and record.job.request.inference_id == args.inference_id
        ):
            continue
        if found is None:
            found = record
        elif isinstance(found, Record):
            raise CommandError(
                f"There is more than one record ({found.place}, {record.place}); "
                "choose with --line or --inference-id."
            )
        else:
            break
    if found is None:
        wanted = [f"starts on line {args.line}"] if args.line else []
        wanted += [f"has the id {args.inference_id}"] if args.inference_id else []
        raise CommandError(
            f"No readable record in {display_name(args.file)} {' and '.join(wanted)}."
        )
    if isinstance(found, Failure):
        raise CommandError(f"{found.place}: {found.detail}")
    return found


def _position(asked: int | None, draws: Replayer, result: ValidationResponse) -> int:
    count = len(draws.artifact.positions)
    if asked is not None:
        if asked >= count:
            raise CommandError(f"The answer's positions are 0 to {count - 1}.")
        return asked
    if result.replay and result.replay.fraud_position >= 0:
        return result.replay.fraud_position
    if result.replay and result.replay.n_inconclusive:
        return next(i for i in range(count) if not draws.replay(i).n_honest)
    return 0


def _as_json(
    checked: Checked,
    draws: Replayer | None,
    draw: ExplainedDraw | None,
    vocabulary: TokenTexts | None,
) -> dict[str, Any]:
    explanation = outcome_json(checked) | {"object": "explanation", "draw": None}
    if draws and draw:
        fields = explanation["draw"] = {
            "contract_version": draws.artifact.contract_version,
            "rule": dataclasses.asdict(draws.rule),
            **dataclasses.asdict(draw),
        }
        if vocabulary:
            fields["reported_text"] = vocabulary.text(draw.reported_token)
            for entry in fields["entries"]:
                entry["text"] = vocabulary.text(entry["token"])
    return explanation


def _as_lines(
    checked: Checked,
    draws: Replayer | None,
    draw: ExplainedDraw | None,
    vocabulary: TokenTexts | None,
) -> Iterator[str]:
    yield OFFLINE_NOTE
    yield ""
    request = checked.record.job.request
    facts = [
        ("Record", checked.record.place),
        ("Request", f"inference_id {request.inference_id}, seed {request.seed}"),
        ("Stage 1", verdict_text(checked.result)),
    ]
    if draws is None or draw is None:
        yield from table(facts, "<<")
        yield ""
        yield "The answer has no position that can be shown."
        return

    def named(token: str) -> str:
        return f"{token} {_quoted(token, vocabulary)}".rstrip()

    settings = dataclasses.asdict(draws.rule).items()
    rule = ", ".join(f"{name} {value}" for name, value in settings if value is not None)
    facts += [
        ("Rule", f"contract {draws.artifact.contract_version}, {rule}"),
        ("Position", f"{draw.position} of 0..{len(draws.artifact.positions) - 1}"),
    ]
    if draw.expected_token is not None:
        number = f"{draw.generator_output} mod {WEIGHT_SCALE} = {draw.random_number}"
        facts += [
            ("Seed", draw.seed),
            ("Random number", number),
            ("Expected token", named(draw.expected_token)),
        ]
    facts.append(("Reported token", named(draw.reported_token)))
    yield from table(facts, "<<")
    yield ""
    yield from _entry_table(draw, vocabulary)
    yield ""
    yield from _conclusion(draws, draw)


def _entry_table(draw: ExplainedDraw, vocabulary: TokenTexts | None) -> Iterator[str]:
    listed = any(entry.token == draw.reported_token for entry in draw.entries)
    drawn = draw.expected_token is not None

    def row(entry: ListedToken) -> list[object]:
        marks = ["expected"] if entry.token == draw.expected_token else []
        marks += ["reported"] * (
            entry.token == (draw.reported_token if listed else TAIL)
        )
        return [
            entry.token,
            _quoted(entry.token, vocabulary),
            entry.logprob,
            "filtered" if entry.weight is None else entry.weight,
            "{}..{}".format(*entry.interval) if entry.interval else "",
            f"<- {', '.join(marks)}" if marks else "",
        ]

    rows: list[list[object]] = [["token", "text", "logprob", "weight", "interval", ""]]
    rows += map(row, draw.entries)
    shown = [True, vocabulary is not None, True, drawn, drawn, True]
    columns = [index for index, is_shown in enumerate(shown) if is_shown]
    return table(
        [[cells[i] for i in columns] for cells in rows],
        "".join("><>>><"[i] for i in columns),
    )


def _conclusion(draws: Replayer, draw: ExplainedDraw) -> Iterator[str]:
    if draws.rule.greedy:
        valid = [entry for entry in draw.entries if is_decimal(entry.logprob)]
        yield "A greedy answer has no draw, so only Stage 2 can decide this position."
        if valid:
            best = max(float(entry.logprob) for entry in valid)
            tokens = [entry.token for entry in valid if float(entry.logprob) == best]
            yield f"The highest listed logprob is that of {' and '.join(tokens)}."
        return
    if draw.verdict is Verdict.INCONCLUSIVE:
        yield f"This position cannot be replayed: {draw.detail}."
        return

    landing = f"{draw.random_number} lies in the interval of {draw.expected_token}"
    if draw.verdict is Verdict.FRAUD:
        needs = ", which needs an unlisted token" if draw.expected_token == TAIL else ""
        yield f"Mismatch: {landing}{needs}, but {draw.reported_token} was reported."
    elif draw.expected_token == TAIL:
        yield f"Match: {landing}, and the reported token is not listed."
        yield (
            f"The next random number, {draw.tail_number!r}, picks among the unlisted "
            "tokens. Only Stage 2 can check that choice."
        )
    else:
        yield f"Match: {landing}, the reported token."
    if (contract := draws.artifact.contract).is_prefiltered:
        yield (
            f"Under {contract.version} the executor filters the list; "
            "replay uses only temperature."
        )


def _quoted(token: str, vocabulary: TokenTexts | None) -> str:
    text = vocabulary.text(token) if vocabulary else None
    return "" if text is None else repr(text)
