# SPDX-License-Identifier: Apache-2.0
"""A provider as it is shown: its standing, in the light of how its validators fare."""

import time
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from vllm_audit.standing.advice import of_failing
from vllm_audit.standing.billing_findings import ProviderFinding
from vllm_audit.standing.peers import Peers
from vllm_audit.standing.provider import Standing, StateName
from vllm_audit.standing.spot_costs import SpotCosts
from vllm_audit.standing.validator_advice import NO_JUDGE, explain
from vllm_audit.standing.validator_health import Health, Waiting, why_waiting
from vllm_verify.client import Cause
from vllm_verify.display.text import counted, when
from vllm_verify.evidence.error_meter import Estimate
from vllm_verify.evidence.ledger import COVERED

# With no try at any validator for this long, no worker is at work.
_UNATTENDED_SECONDS = 1000
# A router's state leaves out the upstreams that it has not used for this long.
_IN_USE_SECONDS = 7 * 24 * 3600
GRAVEST_FIRST = "fraud", "suspect", "unverifiable", "unchecked", "ok"
_ERRORS_OF_AN_OUTAGE = 5
_FAILING = (
    "Its latest requests all got an error, and no answer.",
    "Check its key and its status page, or send your requests elsewhere.",
)
_DOUBT = (
    "The evidence against it comes from the validator {}, which agrees with no "
    "provider and may be the one at fault."
)
_AFTER_DOUBT = (
    "Check that validator's weights. If they are wrong, start the right model at "
    "another address. If they are right, add a provider that you trust."
)


@dataclass
class ActionsTaken:
    """What is done about a provider."""

    fallback: str | None = None
    block: bool = False
    sent_to: str | None = None
    """Who gets its requests now. None if they are refused, or it has no address."""
    is_blocked: bool = False
    diverted: int = 0
    blocked: int = 0
    """How many requests have gone to a fallback, and how many were refused."""
    history: list[dict[str, Any]] = field(default_factory=list)
    """Its dismissed ledgers, the oldest first."""

    @property
    def ledger(self) -> int:
        return len(self.history) + 1


@dataclass
class Summary:
    name: str
    standing: Standing = field(default_factory=Standing)
    backlog: list[Waiting] = field(default_factory=list)
    answers: int = 0
    """That passed through a gateway, picked or not, or were imported."""
    skipped: dict[str, int] = field(default_factory=dict)
    errors_in_a_row: int = 0
    doubted: list[str] = field(default_factory=list)
    """The addresses of the doubted validators whose evidence the standing has."""
    validators: list[Health] = field(default_factory=list)
    actions: ActionsTaken = field(default_factory=ActionsTaken)
    spot_checks: SpotCosts = field(default_factory=SpotCosts)
    peers: Peers = field(default_factory=lambda: Peers({}), compare=False)
    upstreams: list["Summary"] = field(default_factory=list)
    """If it is a router. Its own standing has only the answers of no upstream."""

    @property
    def pending(self) -> int:
        return sum(group.answers for group in self.backlog)

    @property
    def waiting(self) -> dict[str, int]:
        """The answers that a validator has failed, by cause, the commonest first."""
        found = Counter[str]()
        for group in self.backlog:
            if group.trouble:
                found[group.trouble] += group.answers
        return dict(found.most_common())

    @cached_property
    def state(self) -> StateName:
        if upstream := self.deciding_upstream:
            return "suspect" if upstream.state == "fraud" else upstream.state
        return self._own_state

    @cached_property
    def deciding_upstream(self) -> "Summary | None":
        """The gravest that is in use, unless the router's own answers are as grave."""
        members = [each for each in self.upstreams if each._is_in_use]
        if members and (self._is_in_use or self._own_state != "unchecked"):
            members.insert(0, self)
        gravest = min(
            members, key=lambda each: GRAVEST_FIRST.index(each._own_state), default=None
        )
        return None if gravest is self else gravest

    @property
    def _own_state(self) -> StateName:
        return "suspect" if self._is_in_doubt else self.standing.state

    @property
    def _is_in_use(self) -> bool:
        idle_for = time.time() - self.standing.last_verdict_at
        return bool(self.pending) or idle_for < _IN_USE_SECONDS

    @property
    def is_stopped(self) -> bool:
        """Whether its fallback or its block acts."""
        return self.standing.ledger.is_past_bound and not self._is_in_doubt

    @property
    def is_failing(self) -> bool:
        return self.errors_in_a_row >= _ERRORS_OF_AN_OUTAGE

    @property
    def tokens_needed(self) -> int | None:
        """None where more of the same answers will not earn it `ok`."""
        standing, ledger = self.standing, self.standing.ledger
        lagging = [own for own in standing.models.values() if not ledger.is_ok(own)]
        is_stuck = of_failing(lagging[0]) if lagging else standing.reasons
        return None if is_stuck and not ledger.is_covered else standing.tokens_needed

    def peers_errors(self, model: str) -> dict[str, Estimate]:
        return self.peers.errors(self.standing.errors[model].model, self.name)

    def peers_error(self, model: str) -> Estimate | None:
        return self.peers.median_error(self.standing.errors[model].model, self.name)

    @property
    def findings(self) -> list[ProviderFinding]:
        return [self.peers.beside(own, self.name) for own in self.standing.findings]

    @property
    def why(self) -> str:
        return self._explanation[0]

    @property
    def next_step(self) -> str:
        return self._explanation[1]

    def as_json(self) -> dict[str, Any]:
        standing, ledger = self.standing, self.standing.ledger
        return {
            "name": self.name,
            **standing.as_json(),
            "findings": [finding._asdict() for finding in self.findings],
            "errors": [self._errors_of(model) for model in standing.measured_models],
            "tokens_needed": self.tokens_needed,
            "state": self.state,
            "why": self.why,
            "next_step": self.next_step,
            **standing.verdicts,
            **self.counts(),
            "log10_bound": ledger.threshold,
            "unjudged_share": round(ledger.unjudged_share, 3),
            "spot_checks": vars(self.spot_checks),
            "upstreams": [each.name for each in self.upstreams],
            **vars(self.actions),
        }

    def counts(self) -> dict[str, Any]:
        """The part of the API that the metrics have too."""
        return {
            "pending": self.pending,
            "waiting": self.waiting,
            "answers": self.answers,
            "tokens_checked": self.standing.tokens,
            "log10_evidence": self.standing.ledger.distance.log10_total,
            "reasons": self.standing.reasons,
            "skipped": self.skipped,
        }

    def _errors_of(self, model: str) -> dict[str, Any]:
        record, peers = self.standing.ledger.models.get(model), self.peers_error(model)
        error, history = record and record.error, self.standing.errors[model].history
        return {
            "model": model,
            "error_nats": error and error._asdict(),
            "reference_nats": record and record.reference_nats,
            "lines": record and record.lines.model_dump(),
            "peers_error_nats": peers and peers._asdict(),
            "error_history": [point._asdict() for point in history],
        }

    @property
    def _is_in_doubt(self) -> bool:
        return bool(self.doubted) and self.standing.ledger.is_accused

    @cached_property
    def _explanation(self) -> tuple[str, str]:
        if upstream := self.deciding_upstream:
            if upstream.state == "ok":
                fine = "Each upstream that it has used lately is ok."
                return _FAILING if self.is_failing else (fine, upstream.next_step)
            why = f"Its upstream {upstream.name} is `{upstream.state}`."
            return why, "Each upstream is judged apart. See that one's page."
        if self._is_in_doubt:
            return _DOUBT.format(self.doubted[0]), _AFTER_DOUBT
        why, step = own = self.standing.explanation
        hold_up = self._hold_up() or (_FAILING if self.is_failing else None)
        if self.state == "unchecked":
            return hold_up or self._nothing_to_check() or self._skipped() or own
        if hold_up:
            return f"{why} {hold_up[0]}", hold_up[1] if self.state == "ok" else step
        return own

    def _hold_up(self) -> tuple[str, str] | None:
        """What keeps its waiting answers from their verdicts."""
        if not self.pending:
            return None
        tries = [health.last_try_at or 0 for health in self.validators]
        since = max([min(group.due_since for group in self.backlog), *tries])
        if not tries or time.time() - since > _UNATTENDED_SECONDS:
            waiting = f"{counted(self.pending, 'answer')} waiting"
            return f"No validator is at work, with {waiting}.", NO_JUDGE
        return why_waiting(self.backlog, self.validators)

    def _skipped(self) -> tuple[str, str] | None:
        share = self.standing.ledger.unjudged_share
        skipped = sum(self.skipped.values()) - self.skipped.get("provider_error", 0)
        if share <= 1 - COVERED or skipped <= sum(self.standing.reasons.values()):
            return None
        return (
            f"About {share:.0%} of its recent traffic could not be audited.",
            "See the causes under `skipped`.",
        )

    def _nothing_to_check(self) -> tuple[str, str] | None:
        if self.standing.checked:
            return None
        if self.pending:
            return "Its first answers wait for their verdicts.", "Wait for them."
        if history := self.actions.history:
            at = when(history[-1]["dismissed_at"])
            return (
                f"It was dismissed at {at}, and nothing has been checked since.",
                "Send it requests, or probe it.",
            )
        if "validator_refused" in self.skipped:
            problem, step = explain(Cause.REFUSED)
            return f"The validator {problem}.", step
        if self.skipped:
            return (
                "Nothing has been checked, and some requests were skipped.",
                "See the causes under `skipped`, or probe it.",
            )
        if self.answers:
            return (
                "None of its answers has been picked for checking yet.",
                "Send more requests, raise `sample_rate`, or probe it.",
            )
        return (
            "Nothing has been checked, because no answer has passed through.",
            "Point your app at the gateway, or probe it.",
        )
