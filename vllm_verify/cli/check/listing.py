# SPDX-License-Identifier: Apache-2.0
"""What `check` prints, as lines for people and as JSON for programs."""

import argparse
from collections import Counter
from collections.abc import Iterator
from typing import Any

from vllm_verify.cli.check.tally import ExecutorTotals, Tally
from vllm_verify.cli.outcomes import Checked, Outcome
from vllm_verify.cli.terminal import json_line, table
from vllm_verify.display.text import counted, printable
from vllm_verify.evidence.ledger import Ledger, State
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import Draw, Verdict
from vllm_verify.wire.request import Job

_MAX_EXECUTOR_ROWS = 20
_TEXT_COLUMNS = "executor", "error", "state"
_OPTIONAL_COLUMNS = "mean similarity", "fleet"


def line_to_print(outcome: Outcome, args: argparse.Namespace) -> str | None:
    if args.quiet and isinstance(outcome, Checked) and outcome.is_unremarkable:
        return None
    return json_line(outcome_json(outcome)) if args.json else outcome_line(outcome)


def summary_to_print(tally: Tally, args: argparse.Namespace) -> list[str]:
    return [json_line(summary_json(tally))] if args.json else [*summary_lines(tally)]


def verdict_text(result: ValidationResponse) -> str:
    if result.reason is None:
        return result.verdict
    return f"{result.verdict} ({result.reason}, fault {result.fault}): {result.detail}"


def label_of(job: Job) -> str:
    if job.draw is Draw.CONTRACT:
        return job.request.inference_id
    return f"draw {job.draw}"


def outcome_line(outcome: Outcome) -> str:
    if not isinstance(outcome, Checked):
        return printable(f"{outcome.place}: error: {outcome.detail}")
    record, result = outcome.record, outcome.result
    line = f"{record.place}: {label_of(record.job)}: {verdict_text(result)}"
    if result.distance:
        line += f" [log10 evidence {result.distance.log10_evidence:+.2f}]"
    elif result.verdict is Verdict.HONEST:
        line += " [model not checked]"
    if result.token_source == "text":
        line += " [tokens made from the text]"
    if similarity := outcome.similarity:
        shown = similarity.problem or f"{similarity.value:.4f}"
        line += f" [Gonka's similarity: {shown}{', disagrees' * outcome.is_disputed}]"
    return printable(line)


def outcome_json(outcome: Outcome) -> dict[str, Any]:
    if not isinstance(outcome, Checked):
        file, line = outcome.place
        return {"object": "error", "file": file, "line": line, "detail": outcome.detail}
    record = outcome.record
    # The report asks for these on its own totals.
    scores = {"distance": {"positions"}}
    hidden: Any = (
        None if record.job.per_position else {**scores, "choices": {"__all__": scores}}
    )
    gonka = outcome.similarity and {
        "gonka_similarity": outcome.similarity.value,
        "gonka_disagrees": outcome.is_disputed,
    }
    return {
        "object": outcome.result.object,
        "file": record.place.file,
        "line": record.place.line,
        "executor": record.executor.name,
        "inference_id": record.job.request.inference_id or None,
        "model_checked": outcome.result.distance is not None,
        **outcome.result.model_dump(mode="json", exclude=hidden),
        **(gonka or {}),
    }


def flag_text(ledger: Ledger) -> str:
    """The ledger's state with its cause."""
    if name := ledger.resembles:
        grade = "fraud" if ledger.state is State.FRAUD else "suspect"
        return f"{grade}, it resembles {name}"
    if ledger.evidence_convicts:
        return f"fraud, by the evidence at counted answer {ledger.distance.raised_at:,}"
    if ledger.state is State.SUSPECT and (number := ledger.plain.raised_at):
        return f"suspect, and fraud at answer {number:,} if it ran the requests as sent"
    return ledger.state


def peak_text(ledger: Ledger) -> str:
    """Of the answers' evidence, whether or not it may convict."""
    alarms = [alarm for alarm in (ledger.distance, ledger.plain) if alarm.answers]
    return f"{max(alarm.log10_peak for alarm in alarms):+.2f}" if alarms else "-"


def error_text(ledger: Ledger) -> str:
    error = ledger.leading_model and ledger.leading_model.error
    return "{:.2f} ({:.2f} to {:.2f})".format(*error) if error else "-"


def fleet_text(totals: ExecutorTotals) -> str:
    return "-" if totals.fleet_nats is None else f"{totals.fleet_nats:.2f}"


def remarks(totals: ExecutorTotals) -> Iterator[str]:
    """What its row of the table does not say."""
    ledger, model = totals.ledger, totals.ledger.leading_model
    if totals.off_seed.is_raised:
        yield (
            "it does not follow the seed. Speculative decoding and other runners do "
            "that, and so does a forger."
        )
    explained = "seed" if totals.off_seed.is_raised else None
    if model and model.accused_by not in (None, explained):
        yield f"its error is {model.error_in_words}."
    if ledger.reasons:
        yield f"{unverifiable_text(ledger)}."
    if totals.errors:
        yield f"{counted(totals.errors, 'record')} could not be judged."


def unverifiable_text(ledger: Ledger) -> str:
    reasons = Counter(ledger.reasons).most_common()
    answers = counted(ledger.unverifiable.answers, "answer")
    return (
        f"{ledger.num_unverifiable:,} of {answers} unverifiable "
        f"({', '.join(f'{count:,} {reason}' for reason, count in reasons)})"
    )


def similarity_text(totals: ExecutorTotals) -> str:
    return "-" if (mean := totals.mean_similarity) is None else f"{mean:.4f}"


def rule_text(tally: Tally) -> str:
    evidence = (
        "Evidence is the log10 of the odds against an executor, added up over its "
        f"counted answers, and {tally.threshold:+.2f} is fraud. The error is how far "
        "its logits are from the model's: 0.1 nats changes a token's odds by 10%. "
    )
    return (
        f"{'' if tally.offline else evidence}{100 * tally.allowed_unverifiable:g}% of "
        "answers may be unverifiable. The chance of a false alarm is at most "
        f"{tally.false_fraud_bound:g}."
    )


def summary_lines(tally: Tally) -> Iterator[str]:
    yield ""
    executors = tally.by_executor()
    if any(
        totals.ledger.distance.answers
        or totals.off_seed.answers
        or totals.ledger.state in (State.SUSPECT, State.UNVERIFIABLE)
        or totals.executor.known_by != "file"
        for totals in executors
    ):
        shown = executors[: max(_MAX_EXECUTOR_ROWS, tally.num_flagged())]
        yield from _executor_lines(shown)
        if len(executors) > len(shown):
            yield f"... and {len(executors) - len(shown):,} more, which --json lists."
        yield rule_text(tally)
        yield ""
    yield from map(printable, tally.caveats())
    counts = [f"{tally.verdicts[verdict]:,} {verdict}" for verdict in Verdict]
    if tally.errors:
        counts.append(counted(tally.errors, "error"))
    yield ", ".join(counts) + "."


def _executor_lines(executors: list[ExecutorTotals]) -> Iterator[str]:
    rows: list[dict[str, object]] = [
        {
            "executor": own.executor.name,
            **{verdict: own.verdicts[verdict] for verdict in Verdict},
            "counted": own.ledger.distance.answers,
            "mean similarity": similarity_text(own),
            "peak log10 evidence": peak_text(own.ledger),
            "error": error_text(own.ledger),
            "fleet": fleet_text(own),
            "state": flag_text(own.ledger),
        }
        for own in executors
    ]
    unused = [n for n in _OPTIONAL_COLUMNS if all(row[n] == "-" for row in rows)]
    names = [name for name in rows[0] if name not in unused]
    align = "".join("<" if name in _TEXT_COLUMNS else ">" for name in names)
    yield from table([names, *([row[name] for name in names] for row in rows)], align)
    for own in executors:
        yield from (printable(f"{own.executor.name}: {text}") for text in remarks(own))


def summary_json(tally: Tally) -> dict[str, Any]:
    return {
        "object": "summary",
        **{verdict: tally.verdicts[verdict] for verdict in Verdict},
        "errors": tally.errors,
        "stopped": tally.stopped,
        "reasons": dict(tally.reasons.most_common()),
        "honest_without_distance": tally.honest_without_distance,
        "honest_without_text": tally.honest_without_text,
        "notes": tally.caveats(),
        "false_fraud_bound": tally.false_fraud_bound,
        "allowed_unverifiable": tally.allowed_unverifiable,
        "executors": [_executor_json(totals) for totals in tally.by_executor()],
        "exit_status": tally.exit_status(),
    }


def _executor_json(totals: ExecutorTotals) -> dict[str, Any]:
    ledger = totals.ledger
    pooled, mean = ledger.distance.answers, totals.mean_similarity
    return {
        "executor": totals.executor.name,
        "known_by": totals.executor.known_by,
        "state": ledger.state,
        **{verdict: totals.verdicts[verdict] for verdict in Verdict},
        "errors": totals.errors,
        "pooled": pooled,
        "repeated": totals.repeated,
        "log10_evidence": totals.log10_evidence_sum if pooled else None,
        "peak_log10_evidence": ledger.distance.log10_peak if pooled else None,
        **({} if mean is None else {"mean_gonka_similarity": mean}),
        **ledger.error_as_json(),
        "fleet_nats": totals.fleet_nats,
        "is_off_seed": totals.off_seed.is_raised,
        "resembles": ledger.resembles,
        "lineup": ledger.lineup_as_json(),
        "pool_is_fraud": ledger.evidence_convicts,
        "pool_fraud_at": ledger.distance.raised_at,
        "unverifiable": {
            "count": ledger.num_unverifiable,
            "out_of": ledger.unverifiable.answers,
            "reasons": dict(Counter(ledger.reasons).most_common()),
            "first_flagged_at": ledger.unverifiable.raised_at,
        },
    }
