# SPDX-License-Identifier: Apache-2.0
"""Counts verdicts, and keeps a ledger for each executor."""

import sqlite3
from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from functools import partial

from vllm_verify.cli.exits import Exit
from vllm_verify.cli.outcomes import Checked, Outcome
from vllm_verify.display.text import counted
from vllm_verify.evidence.ledger import Ledger, State
from vllm_verify.evidence.pool import counted_report, fraud_threshold
from vllm_verify.evidence.trust import apply_trust
from vllm_verify.result import ValidationResponse
from vllm_verify.saved.executors import Executor
from vllm_verify.verdicts import Reason, Verdict

EXIT_FOR = {
    Verdict.HONEST: Exit.OK,
    Verdict.FRAUD: Exit.FRAUD,
    Verdict.INCONCLUSIVE: Exit.INCONCLUSIVE,
}
OFFLINE_NOTE = (
    "The model was not checked: Stage 2 was not run and the delivered text was not "
    "checked, so honest means only that the tokens follow from the reported logprobs."
)


@dataclass
class ExecutorTotals:
    """One executor's answers."""

    executor: Executor
    number: int
    ledger: Ledger
    verdicts: Counter[Verdict] = field(default_factory=Counter)
    repeated: int = 0
    log10_evidence_sum: float = 0.0
    """For the JSON output. It decides nothing."""
    similarity_sum: float = 0.0
    num_similarities: int = 0

    @property
    def mean_similarity(self) -> float | None:
        count = self.num_similarities
        return self.similarity_sum / count if count else None


class Tally:
    def __init__(
        self,
        false_fraud_bound: float,
        allowed_unverifiable: float,
        offline: bool,
        trusted: Collection[str] = (),
    ) -> None:
        self.false_fraud_bound = false_fraud_bound
        self.allowed_unverifiable = allowed_unverifiable
        self.threshold = fraud_threshold(false_fraud_bound)
        self.offline = offline
        self.verdicts: Counter[Verdict] = Counter()
        self.reasons: Counter[Reason] = Counter()
        self.errors = 0
        self.failures: list[str] = []
        """What went wrong with the run itself, as sentences."""
        self.stopped = False
        self._stop_status: Exit | None = None
        self.honest_without_distance = 0
        self.honest_without_text = 0
        self.honest_without_seed = 0
        self.disputed = 0
        self.under_own_policy = 0
        self.has_similarity = False
        self.trusted = trusted
        self.uncompared: dict[str, tuple[int, str]] = {}
        """For each suspect, how many answers it was not compared with, and why."""
        self._accounts: dict[Hashable, ExecutorTotals] = {}
        # A nameless database is a temporary file, so memory does not grow with it.
        self._seen = sqlite3.connect("")
        self._seen.execute(
            "CREATE TABLE seen (account, alarm, seed, "
            "PRIMARY KEY (account, alarm, seed)) WITHOUT ROWID"
        )

    def close(self) -> None:
        self._seen.close()

    def add(self, outcome: Outcome) -> None:
        if not isinstance(outcome, Checked):
            self.errors += 1
            if outcome.stops_run:
                self.stop("of its last error")
            return
        record, result = outcome.record, outcome.result
        self.verdicts[result.verdict] += 1
        if result.reason:
            self.reasons[result.reason] += 1
        if result.verdict is Verdict.HONEST:
            self.honest_without_distance += result.distance is None
            self.honest_without_text += not result.text_checked
            self.honest_without_seed += "request.seed" in result.unchecked

        self.disputed += outcome.is_disputed
        account, job = self._account(record.executor), record.job
        account.verdicts[result.verdict] += 1
        self.under_own_policy += isinstance(job.policy, str | dict)
        if outcome.similarity and outcome.similarity.value is not None:
            self.has_similarity = True
            account.similarity_sum += outcome.similarity.value
            account.num_similarities += 1
        self._note_lineup(account, result)
        for index, choice in enumerate(result.choices or [result]):
            self._pool(
                account, choice, job.request.of_choice(index, job.draw).base_seed
            )

    def _note_lineup(self, account: ExecutorTotals, result: ValidationResponse) -> None:
        if self.trusted:
            own = [
                a for a in self._accounts.values() if a.executor.name in self.trusted
            ]
            is_trusted = account.executor.name in self.trusted
            apply_trust(result, [each.ledger for each in own], is_trusted)
        for entry in result.lineup:
            if entry.problem:
                count, _ = self.uncompared.get(entry.name, (0, ""))
                self.uncompared[entry.name] = count + 1, entry.problem

    def _pool(
        self, account: ExecutorTotals, result: ValidationResponse, seed: str
    ) -> None:
        pooled = account.ledger.distance.answers
        is_first = partial(self._is_new, account, alarm="opening")
        account.ledger.add(result, partial(self._is_new, account, seed), is_first)
        if report := counted_report(result):
            if account.ledger.distance.answers > pooled:
                account.log10_evidence_sum += report.log10_evidence
            else:
                account.repeated += 1

    def stop(self, because: str, status: Exit | None = None) -> None:
        """With no status of its own, a stop counts as an error."""
        self.stopped, self._stop_status = True, status
        self.failures.append(
            f"The run stopped because {because}; later records were not checked."
        )

    def accounts(self) -> list[ExecutorTotals]:
        """The most suspect first."""
        return sorted(
            self._accounts.values(),
            key=lambda account: (
                list(State).index(account.ledger.state),
                account.ledger.resembles is None,
                -account.verdicts[Verdict.FRAUD],
                -account.ledger.distance.log10_peak,
                -account.ledger.num_unverifiable,
            ),
        )

    def num_flagged(self) -> int:
        ledgers = (account.ledger for account in self._accounts.values())
        return sum(
            own.state is not State.NOT_FLAGGED or bool(own.resembles) for own in ledgers
        )

    def caveats(self) -> list[str]:
        """What the counts do not cover."""
        if self.offline:
            return [OFFLINE_NOTE] * bool(self.verdicts) + self.failures
        notes = []
        for count, gap in (
            (self.honest_without_distance, "Stage 2 was not run"),
            (self.honest_without_text, "The delivered text was not checked"),
            (self.honest_without_seed, "Only the tokens' likelihood was checked"),
        ):
            if count:
                notes.append(f"{gap} for {counted(count, 'honest answer')}.")
        if count := self.under_own_policy:
            notes.append(
                f"The record itself chose the policy for {counted(count, 'answer')}. "
                "If an executor may have written it, choose your own with --policy."
            )
        for name, (count, problem) in self.uncompared.items():
            answers = counted(count, "answer")
            notes.append(f"The suspect {name} was not compared on {answers}. {problem}")
        names = {account.executor.name for account in self._accounts.values()}
        for name in sorted(set(self.trusted) - names):
            notes.append(f"No record is from the trusted executor {name}.")
        if self.disputed:
            notes.append(
                f"Gonka's similarity disagrees on {counted(self.disputed, 'answer')}."
            )
        if repeated := sum(account.repeated for account in self._accounts.values()):
            notes.append(f"Left out of the pools: {counted(repeated, 'repeat')}.")
        return self.failures + notes

    def exit_status(self) -> Exit:
        if self._stop_status:
            return self._stop_status
        if self.verdicts[Verdict.FRAUD] or any(
            account.ledger.evidence_convicts for account in self._accounts.values()
        ):
            return Exit.FRAUD
        if self.errors or self.failures:
            return Exit.WRONG_CALL
        is_named = any(account.ledger.resembles for account in self._accounts.values())
        is_open = self.verdicts[Verdict.INCONCLUSIVE] or is_named
        return Exit.INCONCLUSIVE if is_open else Exit.OK

    def _account(self, executor: Executor) -> ExecutorTotals:
        if (identity := executor.identity) not in self._accounts:
            ledger = Ledger(
                false_fraud_bound=self.false_fraud_bound,
                allowed_unverifiable=self.allowed_unverifiable,
            )
            self._accounts[identity] = ExecutorTotals(
                executor, len(self._accounts), ledger
            )
        return self._accounts[identity]

    def _is_new(self, account: ExecutorTotals, base_seed: str, alarm: str) -> bool:
        """This covers equal digests too: a digest includes the artifact's id and seed,
        and Stage 2 runs only when those are the request's."""
        row = account.number, alarm, bytes.fromhex(base_seed)
        query = "INSERT OR IGNORE INTO seen VALUES (?, ?, ?)"
        try:
            return self._seen.execute(query, row).rowcount == 1
        except sqlite3.OperationalError as error:  # Its name for a full disk.
            raise OSError(error) from None
