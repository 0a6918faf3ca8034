# SPDX-License-Identifier: Apache-2.0
"""All that is known of one provider, and what to call it."""

import math
import time
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any, Literal

from pydantic import BaseModel, Field

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.standing import advice
from vllm_audit.standing.billing_findings import KEPT, BillingFindings, ProviderFinding
from vllm_audit.standing.error_history import ErrorHistory
from vllm_audit.standing.policy_history import PolicyHistory
from vllm_audit.standing.traffic_classes import (
    CONTRACT,
    NEEDED_LOG10_SUPPORT,
    SUSPECT_LOG10_EVIDENCE,
    USUAL_RATE,
    TrafficClass,
)
from vllm_verify.evidence.error_size import log_likelihoods
from vllm_verify.evidence.hypotheses import Hypothesis
from vllm_verify.evidence.ledger import Ledger, State
from vllm_verify.evidence.pool import counted_report
from vllm_verify.result import DistanceReport, ValidationResponse
from vllm_verify.verdicts import Reason, Verdict

StateName = Literal["unchecked", "ok", "suspect", "fraud", "unverifiable"]
IsNew = Callable[[bytes], bool]
# The share of recent tokens that must be on tracks which are ok.
COVERED = 0.8
_MOST_TRACKS = 32
_OF_THE_LOGITS = CONTRACT, Hypothesis.LOGPROBS, Hypothesis.GREEDY


class Standing(BaseModel):
    ledger: Ledger = Field(default_factory=Ledger)
    verdicts: dict[str, int] = {"honest": 0, "fraud": 0, "inconclusive": 0}
    reasons: dict[str, int] = {}
    tokens: int = 0
    last_verdict: str | None = None
    tracks: list[TrafficClass] = []
    unjudged: float = 0.0
    """The weight of recent answers that reached no track."""
    books: BillingFindings = Field(default_factory=BillingFindings)
    errors: dict[str, ErrorHistory] = {}
    """For each model that has a track."""
    earlier: int = 0
    """The verdicts of its dismissed ledgers, after which its own are numbered."""
    terms: PolicyHistory = Field(default_factory=PolicyHistory)

    def add(
        self, sample: AuditedAnswer, result: ValidationResponse, is_new: IsNew
    ) -> None:
        """`is_new` says whether this provider has had a key before, and keeps it."""
        self.terms.follow(sample.policy, result, self.ledger, self.tracks)
        for index, choice in enumerate(result.choices or [result]):
            self._add_choice(sample, index, choice, cache(is_new))
        self.verdicts[result.verdict] += 1
        self.last_verdict = result.verdict
        if result.reason:
            self.reasons[result.reason] = self.reasons.get(result.reason, 0) + 1

    def _add_choice(
        self,
        sample: AuditedAnswer,
        index: int,
        result: ValidationResponse,
        is_new: IsNew,
    ) -> None:
        report, seed = result.distance, sample.randomness(index)
        own = sample.question(index)
        keys = {"distance": seed + b"distance", "unverifiable": own + b"unverifiable"}
        pooled = result
        if report and report.fit and result.verdict is Verdict.INCONCLUSIVE:  # noqa: SIM102
            if result.reason is not Reason.RESPONSE_REWRITTEN:  # Its track judges it.
                pooled = result.model_copy(update={"verdict": Verdict.HONEST})
        self.ledger.add(
            pooled, lambda alarm: is_new(keys[alarm]), lambda o: is_new(o.encode())
        )

        tokens = len(report.positions.text) if report and report.positions else 0
        judged = tokens
        if report and report.fit and sample.request.get("tools"):
            # The markup of calls vouches for nothing, and nor does a call in doubt.
            judged = max(report.fit.tokens - report.fit.doubtful_tokens, 0)
            self.unjudged += report.fit.doubtful_tokens
        sizes = {finding.kind: finding.size for finding in result.findings}
        if "prompt" in sizes and result.reason is Reason.BILL_DIFFERS:
            sizes["prompt_billing"] = sizes.pop("prompt")
        if report and (evidence := _evidence_of(result, report)):
            if not is_new(own + b"distance"):
                evidence = {}
            elif report.opening and not is_new(report.opening.encode()):
                evidence, sizes["repetition"] = _of_seeds(evidence), 1
            elif not is_new(keys["distance"]):
                self._pool_given_the_seed(result)
                evidence, sizes["fixed_seed"] = _of_seeds(evidence, *_OF_THE_LOGITS), 1
            self._add_to_track(sample, result, evidence, judged)
        else:
            self._fade()
            self.unjudged += self.tokens / max(self.checked, 1)
        self.tokens += judged
        self.books.add(tokens, sizes)

    def _pool_given_the_seed(self, result: ValidationResponse) -> None:
        """Another prompt has had these random numbers, so only what rests on errors in
        the logits is new."""
        if report := counted_report(result):
            if report.fit and not report.opening:  # Promised: all rests on them.
                self.ledger.add_evidence(report.log10_evidence)
            elif (own := report.log10_evidence_of_logprobs) is not None:
                self.ledger.add_evidence(own)

    def _add_to_track(
        self,
        sample: AuditedAnswer,
        result: ValidationResponse,
        evidence: dict[str, float],
        tokens: int,
    ) -> None:
        temperature = sample.request.get("temperature")
        kind = {
            "model": str(sample.request.get("model") or "")[:200],
            "has_tools": bool(sample.request.get("tools")),
            "path": result.token_source or "artifact",
            "sampling": "left_out"
            if temperature is None
            else "stated"
            if temperature
            else "greedy",
        }
        is_own = (t for t in self.tracks if kind.items() <= vars(t).items())
        if (own := next(is_own, None)) is None:
            self.tracks.sort(key=lambda track: (track.doubt is None, -track.weight))
            self.tracks[_MOST_TRACKS - 1 :] = [own := TrafficClass.model_validate(kind)]
        self._fade()
        own.weight += tokens
        own.suspects = [entry.name for entry in result.lineup]
        for track in self.tracks:
            track.open_suspects = self._not_ruled_out(track.suspects)
        if evidence:
            fit = result.distance.fit if result.distance else None
            own.add(evidence, tokens, fit, sample.time)
        self._add_errors(sample, result, own, bool(evidence))

    def _not_ruled_out(self, names: list[str]) -> list[str]:
        lineup = self.ledger.lineup
        return [n for n in names if n in lineup and not lineup[n].is_ruled_out]

    def _add_errors(
        self,
        sample: AuditedAnswer,
        result: ValidationResponse,
        track: TrafficClass,
        is_new: bool,
    ) -> None:
        models = {each.model for each in self.tracks}
        self.errors = {m: own for m, own in self.errors.items() if m in models}
        if not (is_new and (report := counted_report(result)) and report.positions):
            return
        found = log_likelihoods(report.positions)
        draws, source = found.pop("draws", None), f"{track.sampling} draws"
        own = self.errors.get(track.model) or ErrorHistory()
        if not track.is_at_asked_temperature:
            own.log_likelihoods.pop(source, None)  # They show that, and no error.
        # In text, another split moves the seed's noise.
        elif draws is not None and (track.path != "text" or track.sampling == "greedy"):
            found[source] = draws
        if found or track.model in self.errors:
            self.errors[track.model] = own
            own.model = (sample.model or track.model)[:200]
            own.add(found, len(report.positions.text), sample.time or time.time())

    def _fade(self) -> None:
        self.unjudged *= KEPT
        for track in self.tracks:
            track.weight *= KEPT

    @property
    def checked(self) -> int:
        return sum(self.verdicts.values())

    @property
    def last_number(self) -> int:
        return self.earlier + self.checked

    @property
    def is_accused(self) -> bool:
        """By the evidence on its model, which a wrong validator could have given."""
        is_high = self.ledger.distance.log10_total >= SUSPECT_LOG10_EVIDENCE
        has_doubt = any(track.doubt for track in self.tracks)
        return (
            self.ledger.evidence_convicts
            or is_high
            or has_doubt
            or bool(self._nearest_suspect)
        )

    @property
    def _nearest_suspect(self) -> str | None:
        doubtful = (name for name, own in self.ledger.lineup.items() if own.is_doubtful)
        return self.ledger.resembles or next(doubtful, None)

    @property
    def state(self) -> StateName:
        return self._judged()[0]

    @property
    def why(self) -> str:
        return self._judged()[1]

    @property
    def next_step(self) -> str:
        return self._judged()[2]

    @property
    def tokens_needed(self) -> int:
        """Until `ok`, if it is honest and its traffic stays as it is."""
        if self._is_covered:
            return 0
        if (track := self._lagging) is None:
            return round(NEEDED_LOG10_SUPPORT / USUAL_RATE)
        return math.ceil(track.tokens_needed / max(self._share(track), 0.01))

    @property
    def findings(self) -> list[ProviderFinding]:
        found = {remark.detail: remark for remark in self.books.remarks()}
        for track in self.tracks:
            if (
                estimate := track.other_temperature
            ) is not None and track.doubt != "logprobs":
                remark = advice.of_temperature(track, estimate)
                found[remark.detail] = remark
            if track.doubt == "end_token":
                detail = advice.of_doubt("end_token")[0]
                found[detail] = ProviderFinding("end_token", track.tokens, detail, True)
        return list(found.values())

    def as_json(self) -> dict[str, Any]:
        shares = Counter[str]()
        for track in self.tracks:
            shares[track.path] += self._share(track)  # type: ignore[assignment]
        samplers = (Hypothesis.sampler_of(t.borne_out or "") for t in self._by_weight)
        errors = {
            track.model: {"model": track.model, **own.as_json()}
            for track in self._by_weight
            if (own := self.errors.get(track.model))
        }
        return {
            "policy": self.terms.name,
            "resembles": self.ledger.resembles,
            "lineup": self.ledger.lineup_as_json(),
            "error_nats": next((own["error_nats"] for own in errors.values()), None),
            "errors": list(errors.values()),
            "tokens_needed": self.tokens_needed,
            "findings": [remark._asdict() for remark in self.findings],
            "sampler": next(filter(None, samplers), None),
            "token_sources": {path: round(share, 3) for path, share in shares.items()},
        }

    def _judged(self) -> tuple[StateName, str, str]:
        if self.ledger.state is State.FRAUD:
            return "fraud", *advice.of_fraud(self.ledger)
        if name := self._nearest_suspect:
            return "suspect", *advice.of_likeness(name, self.ledger.lineup[name])
        for track in self._by_weight:
            if doubt := track.doubt:
                return "suspect", *advice.of_doubt(doubt)
        for remark in self.books.remarks():
            if remark.is_real:
                return "suspect", *advice.of_remark(remark)
        for errors in self.errors.values():
            if errors.oddity:
                return "suspect", *advice.of_errors(errors)
        if self.ledger.state is State.UNVERIFIABLE:
            return "unverifiable", *advice.of_unverifiable(self.ledger)
        if self.is_accused or self.last_verdict == "fraud":
            return "suspect", *advice.of_evidence()
        if self._is_covered:
            return "ok", *advice.of_ok(next(t for t in self._by_weight if t.is_ok))
        if self.ledger.reasons and self._lagging is None:
            return "unchecked", *advice.of_unverifiable(self.ledger)
        if self.checked and self._lagging is None and self.reasons:
            return "unchecked", *advice.of_unjudged(self.reasons)
        for name in self._lagging.open_suspects if self._lagging else ():
            if problem := self.ledger.lineup[name].problem:
                return "unchecked", *advice.of_uncompared(name, problem)
        if self.tracks and self._lagging is None:
            return "unchecked", *advice.of_doubtful_calls()
        has_fixed_seed = "fixed_seed" in self.books.entries
        return "unchecked", *advice.of_unchecked(
            self._lagging, self.tokens_needed, has_fixed_seed
        )

    @property
    def _by_weight(self) -> list[TrafficClass]:
        return sorted(self.tracks, key=lambda track: -track.weight)

    @property
    def _lagging(self) -> TrafficClass | None:
        return next((track for track in self._by_weight if not track.is_ok), None)

    @property
    def _is_covered(self) -> bool:
        return (
            sum(self._share(track) for track in self.tracks if track.is_ok) >= COVERED
        )

    def _share(self, track: TrafficClass) -> float:
        total = sum(each.weight for each in self.tracks) + self.unjudged
        return track.weight / (total or 1)


def _evidence_of(
    result: ValidationResponse, report: DistanceReport
) -> dict[str, float]:
    """Against each account. Tokens that are not the answer's vouch for nothing."""
    if report.fit:
        evidence = report.fit.log10_evidence
    elif not counted_report(result):
        return {}
    else:
        as_asked = report.log10_evidence_as_asked
        evidence = {CONTRACT: report.log10_evidence if as_asked is None else as_asked}
    if result.reason in (
        Reason.TEXT_DIFFERS,
        Reason.RESPONSE_REWRITTEN,
        Reason.OFFERS_LESS,
    ):
        return {account: max(value, 0) for account, value in evidence.items()}
    return evidence


def _of_seeds(evidence: dict[str, float], *others: str) -> dict[str, float]:
    kept = Hypothesis.IGNORES_SEED, *others
    return {a: e for a, e in evidence.items() if a in kept or Hypothesis.sampler_of(a)}
