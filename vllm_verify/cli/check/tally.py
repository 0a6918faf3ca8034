# SPDX-License-Identifier: Apache-2.0
"""Counts verdicts, and keeps a ledger for each executor."""

import argparse
import sqlite3
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

from vllm_verify.cli.exits import Exit
from vllm_verify.cli.outcomes import Checked, Outcome
from vllm_verify.display.text import counted
from vllm_verify.evidence.alarm import Alarm
from vllm_verify.evidence.error_meter import ODDS
from vllm_verify.evidence.fleet import bulk_nats, if_credible
from vllm_verify.evidence.ledger import Ledger, State, name_in_ledger
from vllm_verify.evidence.lines import draw_lines, hold_to_lines
from vllm_verify.evidence.pool import counted_report, fraud_threshold
from vllm_verify.evidence.trust import apply_trust, honest_nats
from vllm_verify.policies.policy import Policy
from vllm_verify.policies.stated import describe
from vllm_verify.result import DistanceReport, ValidationResponse
from vllm_verify.saved.executors import Executor
from vllm_verify.verdicts import Draw, Reason, Verdict

EXIT_FOR = {
    Verdict.HONEST: Exit.OK,
    Verdict.FRAUD: Exit.FRAUD,
    Verdict.INCONCLUSIVE: Exit.INCONCLUSIVE,
}
_MOST_POLICIES = 8
OFFLINE_NOTE = (
    "The model was not checked, and neither was the delivered text. With no server, "
    "only Stage 1 runs, which checks that the tokens follow from the reported logprobs."
)


@dataclass
class ExecutorTotals:
    """One executor's answers."""

    executor: Executor
    number: int
    ledger: Ledger
    verdicts: Counter[Verdict] = field(default_factory=Counter)
    errors: int = 0
    """Its records that got no verdict."""
    has_bare_answers: bool = False
    off_seed: Alarm = field(default_factory=Alarm.early)
    """The evidence that it follows no seeded draw, where none was promised."""
    reports: dict[str, DistanceReport] = field(default_factory=dict)
    """The last for each of the ledger's models, to draw its lines from."""
    fleet_nats: float | None = None
    """On its leading model."""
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
        self, args: argparse.Namespace, offline: bool, is_fleet: bool = False
    ) -> None:
        """In a fleet, whose records have their own replays, most nodes are honest."""
        self.false_fraud_bound: float = args.false_fraud_bound
        self.allowed_unverifiable: float = args.allowed_unverifiable
        self.threshold = fraud_threshold(self.false_fraud_bound)
        self.offline, self._is_fleet = offline, is_fleet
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
        self.stated_policies: Counter[Policy] = Counter()
        self._trusts_policy: bool = getattr(args, "trust_policy", False)
        self.trusted, self._precision = args.trusted, args.precision or 16
        self.uncompared: dict[str, tuple[int, str]] = {}
        """For each suspect, how many answers it was not compared with, and why."""
        self._totals: dict[Hashable, ExecutorTotals] = {}
        # A nameless database is a temporary file, so memory does not grow with it.
        self._seen = sqlite3.connect("", check_same_thread=False)
        self._seen.execute(
            "CREATE TABLE seen (totals, alarm, seed, "
            "PRIMARY KEY (totals, alarm, seed)) WITHOUT ROWID"
        )

    def close(self) -> None:
        self._seen.close()

    def add(self, outcome: Outcome) -> None:
        if not isinstance(outcome, Checked):
            self.errors += 1
            if outcome.stops_run:
                self.stop("of its last error")
            if outcome.executor and outcome.executor.known_by != "file":
                totals = self._totals_of(outcome.executor)
                totals.errors += 1
                totals.ledger.add_unjudged()
            return
        record, result = outcome.record, outcome.result
        job, model = record.job, name_in_ledger(record.job.request.model)
        hold_to_lines(result, self._precision, self._trusted_nats(model))
        self.verdicts[result.verdict] += 1
        if result.reason:
            self.reasons[result.reason] += 1
        if result.verdict is Verdict.HONEST:
            self.honest_without_distance += result.distance is None
            self.honest_without_text += not result.text_checked
            self.honest_without_seed += "request.seed" in result.unchecked

        self.disputed += outcome.is_disputed
        totals = self._totals_of(record.executor)
        totals.has_bare_answers |= job.draw is not Draw.CONTRACT
        totals.verdicts[result.verdict] += 1
        if record.stated_policy:
            self.stated_policies[record.stated_policy] += 1
        if outcome.similarity and outcome.similarity.value is not None:
            totals.similarity_sum += outcome.similarity.value
            totals.num_similarities += 1
        apply_trust(
            result, self._trusted_ledgers(), totals.executor.name in self.trusted
        )
        for entry in result.lineup:
            if entry.problem:
                count, _ = self.uncompared.get(entry.name, (0, ""))
                self.uncompared[entry.name] = count + 1, entry.problem
        for index, choice in enumerate(result.choices or [result]):
            seed = job.request.of_choice(index, job.draw).base_seed
            self._pool(totals, choice, seed, model)
        totals.ledger.was_last_fraud = result.verdict is Verdict.FRAUD

    def _trusted_ledgers(self) -> list[Ledger]:
        totals = self._totals.values() if self.trusted else ()
        return [own.ledger for own in totals if own.executor.name in self.trusted]

    def _trusted_nats(self, model: str) -> float | None:
        known = (own.models.get(model) for own in self._trusted_ledgers())
        return honest_nats(record.error for record in known if record)

    def redraw_lines(self) -> None:
        """From all that is known by now, so that the order of the records is moot."""
        everyone = self._totals.values()
        for model in {model for own in everyone for model in own.reports}:
            sellers = [own for own in everyone if model in own.reports]
            voters = (own for own in sellers if not own.off_seed.is_raised)
            records = (own.ledger.models[model] for own in voters)
            bulk = bulk_nats(records) if self._is_fleet else None
            trusted = self._trusted_nats(model)
            for own in sellers:
                report, record = own.reports[model], own.ledger.models[model]
                honest = trusted or if_credible(bulk, report)
                record.lines = draw_lines(report, self._precision, honest)
                if record is own.ledger.leading_model:
                    own.fleet_nats = bulk

    def _pool(
        self, totals: ExecutorTotals, result: ValidationResponse, seed: str, model: str
    ) -> None:
        pooled = totals.ledger.distance.answers
        is_first = partial(self._is_new, totals, alarm="opening")
        totals.ledger.add(result, partial(self._is_new, totals, seed), is_first, model)
        if report := counted_report(result):
            if totals.ledger.distance.answers > pooled:
                totals.log10_evidence_sum += report.log10_evidence
            else:
                totals.repeated += 1
        if (report := result.distance) and report.fit:
            if result.draw is Draw.VLLM:
                self._note_seed(totals, report)
            reports = totals.reports | {model: _without_scores(report)}
            totals.reports = {name: reports[name] for name in totals.ledger.models}

    def _note_seed(self, totals: ExecutorTotals, report: DistanceReport) -> None:
        fit, evidence = report.fit, report.log10_evidence_as_asked
        if fit and fit.key and evidence is not None and "seed" in fit.errors:  # noqa: SIM102
            if self._is_new(totals, fit.key, "off_seed"):
                totals.off_seed.add(evidence, fraud_threshold(1 / ODDS))

    def stop(self, because: str, status: Exit | None = None) -> None:
        """With no status of its own, a stop counts as an error."""
        self.stopped, self._stop_status = True, status
        self.failures.append(
            f"The run stopped because {because}; later records were not checked."
        )

    def by_executor(self) -> list[ExecutorTotals]:
        """The most suspect first."""
        return sorted(
            self._totals.values(),
            key=lambda totals: (
                list(State).index(totals.ledger.state),
                totals.ledger.resembles is None,
                -totals.verdicts[Verdict.FRAUD],
                -totals.ledger.distance.log10_peak,
                -totals.ledger.num_unverifiable,
            ),
        )

    def num_flagged(self) -> int:
        ledgers = (totals.ledger for totals in self._totals.values())
        return sum(own.state not in (State.NOT_FLAGGED, State.OK) for own in ledgers)

    def _num_not_ok(self) -> int:
        """With no artifact, an `honest` says little, so its executor must earn `ok`."""
        bare = (own for own in self._totals.values() if own.has_bare_answers)
        return sum(own.ledger.state is State.NOT_FLAGGED for own in bare)

    def caveats(self) -> list[str]:
        """What the counts do not cover."""
        if self.offline:
            return [OFFLINE_NOTE] * bool(self.verdicts) + self.failures
        notes = []
        for count, gap in (
            (self.honest_without_distance, "The model was not checked"),
            (self.honest_without_text, "The delivered text was not checked"),
            (self.honest_without_seed, "Only the tokens' likelihood was checked"),
        ):
            if count:
                notes.append(f"{gap} for {counted(count, 'honest answer')}.")
        if count := self._num_not_ok():
            notes.append(
                f"Too little was measured to clear {counted(count, 'executor')}. That "
                "takes hundreds of tokens that are greedy or follow a seed."
            )
        for policy, count in self.stated_policies.most_common(_MOST_POLICIES):
            notes.append(
                f"The record itself chose the policy for {counted(count, 'answer')}. "
                f"{describe(policy, self._trusts_policy)} "
                "If an executor may have written it, choose your own with --policy."
            )
        for name, (count, problem) in self.uncompared.items():
            answers = counted(count, "answer")
            notes.append(f"The suspect {name} was not compared on {answers}. {problem}")
        names = {totals.executor.name for totals in self._totals.values()}
        for name in sorted(set(self.trusted) - names):
            notes.append(f"No record is from the trusted executor {name}.")
        if self.disputed:
            notes.append(
                f"Gonka's similarity disagrees on {counted(self.disputed, 'answer')}."
            )
        if repeated := sum(totals.repeated for totals in self._totals.values()):
            notes.append(f"No evidence was taken from {counted(repeated, 'repeat')}.")
        return self.failures + notes

    def exit_status(self) -> Exit:
        if self._stop_status:
            return self._stop_status
        if self.verdicts[Verdict.FRAUD] or any(
            totals.ledger.evidence_convicts for totals in self._totals.values()
        ):
            return Exit.FRAUD
        if self.errors or self.failures:
            return Exit.WRONG_CALL
        is_open = (
            self.verdicts[Verdict.INCONCLUSIVE]
            or self.num_flagged()
            or self._num_not_ok()
        )
        return Exit.INCONCLUSIVE if is_open else Exit.OK

    def _totals_of(self, executor: Executor) -> ExecutorTotals:
        if (identity := executor.identity) not in self._totals:
            ledger = Ledger(
                false_fraud_bound=self.false_fraud_bound,
                allowed_unverifiable=self.allowed_unverifiable,
            )
            self._totals[identity] = ExecutorTotals(executor, len(self._totals), ledger)
        return self._totals[identity]

    def _is_new(self, totals: ExecutorTotals, base_seed: str, alarm: str) -> bool:
        """This covers equal digests too: a digest includes the artifact's id and seed,
        and Stage 2 runs only when those are the request's."""
        row = totals.number, alarm, bytes.fromhex(base_seed)
        query = "INSERT OR IGNORE INTO seen VALUES (?, ?, ?)"
        try:
            return self._seen.execute(query, row).rowcount == 1
        except sqlite3.OperationalError as error:  # Its name for a full disk.
            raise OSError(error) from None


def _without_scores(report: DistanceReport) -> DistanceReport:
    assert report.fit
    fit = report.fit.model_copy(update={"errors": {}})
    return report.model_copy(update={"positions": None, "fit": fit})
