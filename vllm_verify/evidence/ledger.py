# SPDX-License-Identifier: Apache-2.0
"""One executor's standing over all its answers: is it cheating, is its model the one
that is sold, and can it be checked? docs/design/statistics.md has the assumptions.

Each suspect of a lineup takes its stake from `distance`, so they share one bound.
"""

import math
import time
from collections.abc import Callable
from enum import StrEnum
from functools import cache
from typing import Any, Literal

from pydantic import BaseModel, Field

from vllm_verify.evidence.alarm import Alarm
from vllm_verify.evidence.lines import draw_lines
from vllm_verify.evidence.lineup import Likeness
from vllm_verify.evidence.logprobs import STAKE
from vllm_verify.evidence.model_record import ModelRecord
from vllm_verify.evidence.pool import fraud_threshold, pooled_evidence
from vllm_verify.result import DistanceReport, ValidationResponse
from vllm_verify.verdicts import Reason

AlarmName = Literal["distance", "plain", "unverifiable"]
MAX_SUSPECTS, MAX_MODELS = 64, 32
# An honest executor ever gets this much evidence with a chance of 1 in 100.
SUSPECT_LOG10_EVIDENCE = 2
# The part of a recent sum that is left after each answer.
KEPT = 0.995
# The share of recent tokens that must be of models which are ok.
COVERED = 0.8
_USUAL_TOKENS = 64
# With these, the tokens may not be what the client was given.
_VOUCH_FOR_NOTHING = Reason.TEXT_DIFFERS, Reason.RESPONSE_REWRITTEN, Reason.OFFERS_LESS


def name_in_ledger(model: object) -> str:
    """Of a request's `model`, which may be anything and of any length."""
    return str(model or "")[:200]


class State(StrEnum):
    """The gravest first."""

    FRAUD = "fraud"
    SUSPECT = "suspect"
    UNVERIFIABLE = "unverifiable"
    NOT_FLAGGED = "not_flagged"
    OK = "ok"


class Ledger(BaseModel):
    """Its size is bounded. It is stored as any pydantic model is."""

    false_fraud_bound: float = Field(default=1e-6, gt=0, lt=1)
    allowed_unverifiable: float = Field(default=0.05, gt=0, lt=1)
    distance: Alarm = Field(default_factory=Alarm)
    plain: Alarm = Field(default_factory=Alarm)
    """Each plain request's own evidence, whatever is reported of its prompt. Another
    prompt or temperature could raise it, so it convicts nobody."""
    unverifiable: Alarm = Field(default_factory=Alarm)
    reasons: dict[str, int] = Field(default_factory=dict)
    """How many answers were unverifiable, for each reason."""
    contradictions: int = 0
    """Frauds that chance cannot explain, such as a failed replay."""
    lineup: dict[str, Likeness] = Field(default_factory=dict)
    models: dict[str, ModelRecord] = Field(default_factory=dict)
    """By the name in requests. No model vouches for another."""
    unjudged: float = 0.0
    """Recent tokens that were not measured, as far as they can be guessed."""
    recent_answers: float = 0.0
    was_last_fraud: bool = False

    def add(
        self,
        result: ValidationResponse,
        is_new: Callable[[AlarmName], bool] = lambda _: True,
        is_first: Callable[[str], bool] = lambda _: True,
        model: str = "",
        given_at: float | None = None,
    ) -> None:
        """Answers with one base seed share their random numbers, so must count once.

        `is_new` says whether this is the first with its seed to reach that alarm. A
        retry may bring the evidence that a broken first try did not. `is_first` says
        the same of a report's `opening`, its fit's `key`, and a lineup's `context`s.
        """
        if result.choices:
            for_all = cache(is_new)
            for choice in result.choices:
                self.add(choice, for_all, is_first, model, given_at)
        else:
            if result.distance:
                self._add_lineup(result, is_first)
                is_fresh = self._pool(result.distance, is_new, is_first)
                self._measure(result, model, given_at, is_fresh)
            else:
                self.add_unjudged()
            if is_new("unverifiable"):
                self._add_verdict(result)
            # Stage 2's verdict has a bound for one answer, not for a lifetime of them.
            is_exact = result.reason != Reason.DISTANCE_EXCEEDED
            self.contradictions += result.verdict == "fraud" and is_exact
        self.was_last_fraud = result.verdict == "fraud"

    def _pool(
        self,
        report: DistanceReport,
        is_new: Callable[[AlarmName], bool],
        is_first: Callable[[str], bool],
    ) -> bool:
        """Returns whether the answer's errors are new."""
        # It may come from a cache. To drop it would leave only the rare answers.
        most = 0 if report.opening and not is_first(report.opening) else math.inf
        key = report.fit and report.fit.key
        is_fresh = bool(key and is_first(key) and most)
        if report.counts_if_same_prompt and is_new("plain"):
            self.plain.add(min(report.log10_evidence, most), self.threshold)
        if report.counts and is_new("distance"):
            self.add_evidence(min(pooled_evidence(report), most))
            return is_fresh or not key
        if report.counts and is_fresh:
            self._pool_given_the_seed(report)
        return is_fresh

    def _pool_given_the_seed(self, report: DistanceReport) -> None:
        """Another prompt has had these random numbers, so only what rests on errors in
        the logits is new. A bet on logprobs that is not placed loses its stake."""
        assert report.fit
        if not report.opening:  # The draw was promised, so all rests on them.
            self.add_evidence(report.log10_evidence)
        elif "logprobs" in report.fit.errors:
            own = report.log10_evidence_of_logprobs
            won = 0 if own is None else 10 ** min(own, 100)
            self.add_evidence(math.log10(1 - STAKE + won))

    def _measure(
        self,
        result: ValidationResponse,
        model: str,
        given_at: float | None,
        is_fresh: bool,
    ) -> None:
        if not ((report := result.distance) and (fit := report.fit)):
            return self.add_unjudged()
        self._fade()
        if (record := self.models.get(model := name_in_ledger(model))) is None:
            ranked = sorted(
                self.models.items(), key=lambda m: (not m[1].accused_by, -m[1].weight)
            )
            record = ModelRecord(lines=draw_lines(report))
            self.models = dict([*ranked[: MAX_MODELS - 1], (model, record)])
        record.weight += fit.tokens - fit.doubtful_tokens
        self.unjudged += fit.doubtful_tokens
        record.suspects = [entry.name for entry in result.lineup]
        record.sampler = result.sampler or record.sampler
        vouches = result.reason not in _VOUCH_FOR_NOTHING
        record.add(report, min(given_at or math.inf, time.time()), is_fresh, vouches)

    def _fade(self) -> None:
        self.recent_answers = KEPT * self.recent_answers + 1
        self.unjudged *= KEPT
        for record in self.models.values():
            record.weight *= KEPT

    def add_unjudged(self) -> None:
        """An answer that was not measured. It is taken to be as long as the others."""
        usual = self._recent_tokens / (self.recent_answers or 1) or _USUAL_TOKENS
        self._fade()
        self.unjudged += usual

    def add_evidence(self, log10_evidence: float) -> None:
        """The part of `add` that needs only Stage 2's number."""
        self.distance.add(log10_evidence, self.threshold)

    def _add_lineup(
        self, result: ValidationResponse, is_first: Callable[[str], bool]
    ) -> None:
        entries = {entry.name: entry for entry in result.lineup}
        new = [name for name in entries if name not in self.lineup]
        if new := new[: MAX_SUSPECTS - len(self.lineup)]:
            given = self.distance.give_away(
                len(new) / (1 + len(self.lineup) + len(new))
            )
            self.lineup |= {name: Likeness(stake=given / len(new)) for name in new}
        for name, likeness in self.lineup.items():
            if entry := entries.get(name):
                likeness.add(entry, is_first, self.threshold)

    def _add_verdict(self, result: ValidationResponse) -> None:
        # The validator's own faults count as verifiable. If they were left out, only
        # the bad answers would remain while it is in trouble.
        log10_e_value = -math.inf
        if (
            result.verdict == "inconclusive"
            and result.reason is not None
            and result.fault in ("executor", "unknown")
        ):
            self.reasons[result.reason] = self.reasons.get(result.reason, 0) + 1
            log10_e_value = -math.log10(self.allowed_unverifiable)
        self.unverifiable.add(log10_e_value, self.threshold)

    @property
    def threshold(self) -> float:
        return fraud_threshold(self.false_fraud_bound)

    @property
    def num_unverifiable(self) -> int:
        return sum(self.reasons.values())

    @property
    def evidence_convicts(self) -> bool:
        return self.distance.raised_at is not None or self.lineup_convicts

    @property
    def lineup_convicts(self) -> bool:
        return any(likeness.convicts for likeness in self.lineup.values())

    def lineup_as_json(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "log10_evidence": likeness.log10_total}
            | {"ruled_out": likeness.is_ruled_out}
            | likeness.model_dump(include={"control", "problem"})
            for name, likeness in self.lineup.items()
        ]

    @property
    def resembles(self) -> str | None:
        """Of the suspects whose evidence has passed the bound, that with the most."""
        named = {
            name: (likeness.convicts, likeness.log10_total)
            for name, likeness in self.lineup.items()
            if likeness.is_named
        }
        return max(named, key=named.__getitem__, default=None)

    @property
    def nearest_suspect(self) -> str | None:
        doubtful = (name for name, own in self.lineup.items() if own.is_doubtful)
        return self.resembles or next(doubtful, None)

    def open_suspects(self, record: ModelRecord) -> list[str]:
        known = (name for name in record.suspects if name in self.lineup)
        return [name for name in known if not self.lineup[name].is_ruled_out]

    def is_ok(self, record: ModelRecord) -> bool:
        is_open = record.accused_by or self.open_suspects(record)
        return bool(record.cleared_by) and not is_open

    @property
    def leading_model(self) -> ModelRecord | None:
        """Of those whose error is known, one that is accused, or else the busiest."""
        known = (record for record in self.models.values() if record.error)
        return max(known, key=lambda r: (bool(r.accused_by), r.weight), default=None)

    def error_as_json(self) -> dict[str, Any]:
        own = self.leading_model
        return {
            "error_nats": own and own.error and own.error._asdict(),
            "error_in_words": own and own.error_in_words,
        }

    @property
    def _recent_tokens(self) -> float:
        return sum(record.weight for record in self.models.values()) + self.unjudged

    @property
    def unjudged_share(self) -> float:
        return self.unjudged / (self._recent_tokens or 1)

    @property
    def is_covered(self) -> bool:
        fitting = sum(own.weight for own in self.models.values() if self.is_ok(own))
        return fitting > 0 and fitting >= COVERED * self._recent_tokens

    @property
    def is_past_bound(self) -> bool:
        """Convicted, or it would be if it had our prompts and our temperatures."""
        return self.state is State.FRAUD or self.plain.raised_at is not None

    @property
    def is_accused(self) -> bool:
        """By the evidence on its model, which a wrong validator could have given."""
        return bool(
            self.evidence_convicts
            or self.plain.raised_at
            or self.distance.log10_total >= SUSPECT_LOG10_EVIDENCE
            or self.nearest_suspect
            or any(record.accused_by for record in self.models.values())
        )

    @property
    def state(self) -> State:
        """Fraud is final. The others pass."""
        if self.contradictions or self.evidence_convicts:
            return State.FRAUD
        if self.is_accused or self.was_last_fraud:
            return State.SUSPECT
        if self.unverifiable.is_raised:
            return State.UNVERIFIABLE
        return State.OK if self.is_covered else State.NOT_FLAGGED
