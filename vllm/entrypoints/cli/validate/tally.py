# SPDX-License-Identifier: Apache-2.0
"""Counts verdicts, and pools Stage 2 evidence per executor."""

import sqlite3
from collections import Counter
from dataclasses import dataclass, field

from vllm.entrypoints.cli.validate.exits import Exit
from vllm.entrypoints.cli.validate.outcomes import Checked, Outcome
from vllm.entrypoints.cli.validate.records import Executor
from vllm.entrypoints.cli.validate.terminal import counted
from vllm.entrypoints.openai.validation_sampling import Verdict
from vllm.validation.distance.pool import Pool, counted_report, fraud_threshold
from vllm.validation.verdicts import Reason

EXIT_FOR = {
    Verdict.HONEST: Exit.OK,
    Verdict.FRAUD: Exit.FRAUD,
    Verdict.INCONCLUSIVE: Exit.INCONCLUSIVE,
}
OFFLINE_NOTE = (
    "Stage 1 only: Stage 2 was not run and the delivered text was not checked, "
    "so honest means only that the tokens follow from the reported logprobs."
)


@dataclass
class Account:
    """One executor's answers."""

    executor: Executor
    number: int
    pool: Pool
    verdicts: Counter[Verdict] = field(default_factory=Counter)
    repeated: int = 0


class Tally:
    def __init__(self, false_fraud_bound: float, offline: bool) -> None:
        self.false_fraud_bound = false_fraud_bound
        self.threshold = fraud_threshold(false_fraud_bound)
        self.offline = offline
        self.verdicts: Counter[Verdict] = Counter()
        self.reasons: Counter[Reason] = Counter()
        self.errors = 0
        self.stopped = False
        self.honest_without_distance = 0
        self.honest_without_text = 0
        self._accounts: dict[Executor, Account] = {}
        # A nameless database is a temporary file, so memory does not grow with it.
        self._seen = sqlite3.connect("")
        self._seen.execute(
            "CREATE TABLE seen (pool, seed, PRIMARY KEY (pool, seed)) WITHOUT ROWID"
        )

    def close(self) -> None:
        self._seen.close()

    def add(self, outcome: Outcome) -> None:
        if not isinstance(outcome, Checked):
            self.errors += 1
            self.stopped |= outcome.stops_run
            return
        record, result = outcome.record, outcome.result
        self.verdicts[result.verdict] += 1
        if result.reason:
            self.reasons[result.reason] += 1
        if result.verdict is Verdict.HONEST:
            self.honest_without_distance += result.distance is None
            self.honest_without_text += not result.text_checked

        if record.executor not in self._accounts:
            self._accounts[record.executor] = Account(
                record.executor, len(self._accounts), Pool(self.false_fraud_bound)
            )
        account = self._accounts[record.executor]
        account.verdicts[result.verdict] += 1
        if (report := counted_report(result)) is None:
            return
        if self._is_new(account, record.case.request.base_seed):
            account.pool.add(report.log10_evidence)
        else:
            account.repeated += 1

    def accounts(self) -> list[Account]:
        """The most suspect first."""
        return sorted(
            self._accounts.values(),
            key=lambda account: (
                not account.pool.is_fraud,
                -account.verdicts[Verdict.FRAUD],
                -account.pool.log10_evidence,
            ),
        )

    def num_fraud_pools(self) -> int:
        return sum(account.pool.is_fraud for account in self._accounts.values())

    def caveats(self) -> list[str]:
        """What the counts do not cover."""
        notes = []
        if self.stopped:
            notes.append(
                "The run stopped at its last error; later records were unread."
            )
        if self.offline:
            return [*notes, OFFLINE_NOTE] if self.verdicts else notes
        for count, gap in (
            (self.honest_without_distance, "Stage 2 was not run"),
            (self.honest_without_text, "The delivered text was not checked"),
        ):
            if count:
                notes.append(f"{gap} for {counted(count, 'honest answer')}.")
        if repeated := sum(account.repeated for account in self._accounts.values()):
            notes.append(f"Left out of the pools: {counted(repeated, 'repeat')}.")
        return notes

    def exit_status(self) -> Exit:
        if self.verdicts[Verdict.FRAUD] or self.num_fraud_pools():
            return Exit.FRAUD
        if self.errors:
            return Exit.WRONG_CALL
        return Exit.INCONCLUSIVE if self.verdicts[Verdict.INCONCLUSIVE] else Exit.OK

    def _is_new(self, account: Account, base_seed: str) -> bool:
        """Answers with one id and seed share their random numbers, so count once.

        That covers equal digests: a digest includes the artifact's id and seed, and
        Stage 2 runs only when those are the request's.
        """
        row = account.number, bytes.fromhex(base_seed)
        query = "INSERT OR IGNORE INTO seen VALUES (?, ?)"
        return self._seen.execute(query, row).rowcount == 1
