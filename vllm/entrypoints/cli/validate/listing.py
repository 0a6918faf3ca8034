# SPDX-License-Identifier: Apache-2.0
"""What `check` prints, as lines for people and as JSON for programs."""

from collections.abc import Iterator
from typing import Any

from vllm.entrypoints.cli.validate.outcomes import Checked, Outcome
from vllm.entrypoints.cli.validate.tally import Tally
from vllm.entrypoints.cli.validate.terminal import counted, printable, table
from vllm.entrypoints.openai.validation_sampling import Verdict
from vllm.validation.result import ValidationResponse

_MAX_EXECUTOR_ROWS = 20


def verdict_text(result: ValidationResponse) -> str:
    if result.reason is None:
        return result.verdict
    return f"{result.verdict} ({result.reason}, fault {result.fault}): {result.detail}"


def outcome_line(outcome: Outcome) -> str:
    if not isinstance(outcome, Checked):
        return printable(f"{outcome.place}: error: {outcome.detail}")
    record, result = outcome.record, outcome.result
    line = f"{record.place}: {record.case.request.inference_id}: {verdict_text(result)}"
    if result.distance:
        line += f" [log10 evidence {result.distance.log10_evidence:+.2f}]"
    return printable(line)


def outcome_json(outcome: Outcome) -> dict[str, Any]:
    if not isinstance(outcome, Checked):
        file, line, _ = outcome.place
        return {"object": "error", "file": file, "line": line, "detail": outcome.detail}
    record = outcome.record
    # The report asks for these on its own account.
    hidden = None if record.case.per_position else {"distance": {"positions"}}
    return {
        "object": outcome.result.object,
        "file": record.place.file,
        "line": record.place.line,
        "executor": record.executor.name,
        "inference_id": record.case.request.inference_id,
        **outcome.result.model_dump(mode="json", exclude=hidden),
    }


def summary_lines(tally: Tally) -> Iterator[str]:
    yield ""
    accounts = tally.accounts()
    if any(
        account.pool.answers or account.executor.known_by != "file"
        for account in accounts
    ):
        shown = accounts[: max(_MAX_EXECUTOR_ROWS, tally.num_fraud_pools())]
        rows: list[list[object]] = [
            ["executor", *Verdict, "pooled", "log10 evidence", ""]
        ]
        rows += (
            [
                account.executor.name,
                *(account.verdicts[verdict] for verdict in Verdict),
                account.pool.answers,
                f"{account.pool.log10_evidence:+.2f}" if account.pool.answers else "-",
                "pool is fraud" if account.pool.is_fraud else "",
            ]
            for account in shown
        )
        yield from table(rows, "<>>>>><")
        if len(accounts) > len(shown):
            yield f"... and {len(accounts) - len(shown):,} more, which --json lists."
        if not tally.offline:
            yield (
                f"A pool is fraud from {tally.threshold:+.2f} "
                f"(false-fraud bound {tally.false_fraud_bound:g})."
            )
        yield ""
    counts = [f"{tally.verdicts[verdict]:,} {verdict}" for verdict in Verdict]
    if tally.errors:
        counts.append(counted(tally.errors, "error"))
    yield ", ".join(counts) + "."
    yield from tally.caveats()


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
        "executors": [
            {
                "executor": account.executor.name,
                "known_by": account.executor.known_by,
                **{verdict: account.verdicts[verdict] for verdict in Verdict},
                "pooled": account.pool.answers,
                "repeated": account.repeated,
                "log10_evidence": account.pool.log10_evidence
                if account.pool.answers
                else None,
                "pool_is_fraud": account.pool.is_fraud,
            }
            for account in tally.accounts()
        ],
        "exit_status": tally.exit_status(),
    }
