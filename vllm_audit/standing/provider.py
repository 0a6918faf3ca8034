# SPDX-License-Identifier: Apache-2.0
"""All that is known of one provider: its ledger, and the findings beside it."""

import math
import time
from collections.abc import Callable
from functools import cache
from typing import Any, Literal

from pydantic import BaseModel, Field

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.standing import advice
from vllm_audit.standing.billing_findings import BillingFindings, ProviderFinding
from vllm_audit.standing.error_history import ErrorHistory
from vllm_audit.standing.policy_history import PolicyHistory
from vllm_audit.standing.reference_notes import GreedyUse, with_notes
from vllm_audit.standing.sampling_findings import SamplingFindings
from vllm_audit.standing.serving_findings import ServingFindings, scored_in
from vllm_verify.evidence.error_meter import Estimate
from vllm_verify.evidence.ledger import KEPT, MAX_MODELS, Ledger, State, name_in_ledger
from vllm_verify.evidence.model_record import ModelRecord
from vllm_verify.result import GreedyComparison, ValidationResponse
from vllm_verify.verdicts import Reason, Verdict

StateName = Literal["unchecked", "ok", "suspect", "fraud", "unverifiable"]
IsNew = Callable[[bytes], bool]

# About what an honest provider's greedy answers take to clear it.
TOKENS_TO_CLEAR = 300


class Standing(BaseModel):
    ledger: Ledger = Field(default_factory=Ledger)
    verdicts: dict[str, int] = {"honest": 0, "fraud": 0, "inconclusive": 0}
    reasons: dict[str, int] = {}
    tokens: int = 0
    token_sources: dict[str, float] = {}
    """Recent tokens, by where they came from."""
    billing: BillingFindings = Field(default_factory=BillingFindings, alias="books")
    sampling: dict[str, SamplingFindings] = {}
    errors: dict[str, ErrorHistory] = {}
    greedy_uses: dict[str, GreedyUse] = {}
    """Those three for each of the ledger's models."""
    passing: ServingFindings = Field(default_factory=ServingFindings)
    """Of every answer, with no reference."""
    scored: ServingFindings = Field(default_factory=ServingFindings)
    earlier: int = 0
    """The verdicts of its dismissed ledgers, after which its own are numbered."""
    policies: PolicyHistory = Field(default_factory=PolicyHistory, alias="terms")
    last_verdict_at: float = 0.0

    model_config = {"serialize_by_alias": True}

    def add(
        self,
        answer: AuditedAnswer,
        result: ValidationResponse,
        is_new: IsNew,
        answer_id: str | None = None,
    ) -> None:
        """`is_new` says whether this provider has had a key before, and keeps it."""
        self.policies.follow(answer.policy, result, self.ledger)
        for index, choice in enumerate(result.choices or [result]):
            if choice.reason is Reason.NOT_SAMPLED:  # As an answer that is not picked.
                continue
            self._add_choice(answer, index, choice, cache(is_new))
            if choice.distance or choice.findings:
                is_fresh = is_new(answer.question(index) + b"findings")
                seen = scored_in(choice)
                self.scored.add(answer.shared_model, seen, answer_id, is_fresh)
        self.ledger.was_last_fraud = result.verdict is Verdict.FRAUD
        self.verdicts[result.verdict] += 1
        self.last_verdict_at = time.time()
        if result.reason:
            self.reasons[result.reason] = self.reasons.get(result.reason, 0) + 1

    def _add_choice(
        self,
        answer: AuditedAnswer,
        index: int,
        result: ValidationResponse,
        is_new: IsNew,
    ) -> None:
        seed, question = answer.randomness(index), answer.question(index)
        keys = {"distance": seed, "plain": seed, "unverifiable": question}
        model = name_in_ledger(answer.request.get("model"))
        self.ledger.add(
            _as_measured(result),
            lambda alarm: is_new(keys[alarm] + alarm.encode()),
            lambda key: is_new(key.encode()),
            model,
            answer.time,
        )
        self._note_reference(model, result.greedy)
        report = result.distance
        tokens = len(report.positions.text) if report and report.positions else 0
        sizes = {finding.kind: finding.size for finding in result.findings}
        if "prompt" in sizes and result.reason is Reason.BILL_DIFFERS:
            sizes["prompt_billing"] = sizes.pop("prompt")
        judged = tokens
        if report and (fit := report.fit):
            if answer.request.get("tools"):  # Their markup vouches for nothing.
                judged = max(fit.tokens - fit.doubtful_tokens, 0)
            if fit.key and is_new(question + b"distance"):
                if report.opening and not is_new(report.opening.encode()):
                    sizes["repetition"] = 1
                elif not is_new(seed + b"distance"):
                    sizes["fixed_seed"] = 1
                else:
                    own = self.sampling.setdefault(model, SamplingFindings())
                    own.add(fit, answer.request.get("temperature"))
            self._note_model(answer, model, judged)
            self._note_source(result.token_source or "artifact", judged)
        self.tokens += judged
        self.billing.add(tokens, sizes)

    def _note_model(self, answer: AuditedAnswer, model: str, tokens: int) -> None:
        known = self.ledger.models
        history = self.errors.setdefault(model, ErrorHistory())
        history.model = answer.shared_model
        history.add(known[model].error, tokens, answer.time or time.time())
        if len(self.errors) > MAX_MODELS:
            self.errors = {n: own for n, own in self.errors.items() if n in known}
            self.sampling = {n: own for n, own in self.sampling.items() if n in known}

    def _note_reference(self, model: str, greedy: GreedyComparison | None) -> None:
        use = self.greedy_uses.pop(model, GreedyUse())
        if greedy:
            use.add(greedy)
            uses = [*self.greedy_uses.items(), (model, use)]
            self.greedy_uses = dict(uses[-MAX_MODELS:])

    def asked_of(self, baseline: str) -> set[int]:
        """Those of its questions that would count no more."""
        uses = self.greedy_uses.values()
        return {n for use in uses if use.baseline == baseline for n in use.asked}

    def _note_source(self, source: str, tokens: int) -> None:
        recent = {name: KEPT * count for name, count in self.token_sources.items()}
        self.token_sources = recent | {source: recent.get(source, 0) + tokens}

    @property
    def checked(self) -> int:
        return sum(self.verdicts.values())

    @property
    def last_number(self) -> int:
        return self.earlier + self.checked

    @property
    def state(self) -> StateName:
        return self._judged()[0]

    @property
    def explanation(self) -> advice.Advice:
        return with_notes(self.greedy_uses.values(), *self._judged())

    @property
    def why(self) -> str:
        return self.explanation[0]

    @property
    def next_step(self) -> str:
        return self.explanation[1]

    @property
    def models(self) -> dict[str, ModelRecord]:
        """The busiest first."""
        return dict(sorted(self.ledger.models.items(), key=lambda m: -m[1].weight))

    @property
    def measured_models(self) -> list[str]:
        """The busiest first, and then those that have only a history."""
        names = dict.fromkeys([*self.models, *self.errors])
        return [name for name in names if name in self.errors]

    @property
    def shared_errors(self) -> dict[str, Estimate]:
        """By the validators' name for each model."""
        return {
            self.errors[name].model: error
            for name, record in reversed(self.models.items())
            if name in self.errors and (error := record.error)
        }

    @property
    def honest_errors(self) -> dict[str, Estimate]:
        """Those of the models on which it is ok."""
        ledger = self.ledger
        cleared = (name for name, own in ledger.models.items() if ledger.is_ok(own))
        names = {self.errors[name].model for name in cleared if name in self.errors}
        errors = {} if ledger.is_accused else self.shared_errors
        return {name: error for name, error in errors.items() if name in names}

    @property
    def tokens_needed(self) -> int:
        """Until `ok`, if it is honest and its answers are greedy or seeded."""
        if self.ledger.is_covered:
            return 0
        progress = self._lagging.progress if self._lagging else 0
        return math.ceil(TOKENS_TO_CLEAR * (1 - progress if progress < 1 else 1))

    @property
    def findings(self) -> list[ProviderFinding]:
        both = *self.passing.findings(), *self.scored.findings(self.ledger.is_accused)
        serving = {(each.model, each.kind): each for each in both}
        for model in [model for model, kind in serving if kind == "prompt_dropped"]:
            serving.pop((model, "prompt_short"), None)
        found = [*serving.values(), *self.billing.findings()]
        for name, record in self.models.items():
            if name in self.sampling:
                highs = (m.high for s, m in record.meters.items() if record.clears(s))
                found += self.sampling[name].findings(min(highs, default=None))
        return list({(each.model, each.detail): each for each in found}.values())

    def as_json(self) -> dict[str, Any]:
        models, total = self.models.values(), sum(self.token_sources.values())
        samplers = (record.sampler for record in models if record.follows_seed)
        return {
            "policy": self.policies.name,
            "resembles": self.ledger.resembles,
            "lineup": self.ledger.lineup_as_json(),
            **self.ledger.error_as_json(),
            "match_rate": next((r.match_rate for r in models if r.greedy_tokens), None),
            "tokens_needed": self.tokens_needed,
            "sampler": next(filter(None, samplers), None),
            "token_sources": {
                source: round(count / (total or 1), 3)
                for source, count in self.token_sources.items()
            },
        }

    def _judged(self) -> tuple[StateName, str, str]:
        """The ledger's state, unless a real finding makes it `suspect`."""
        ledger = self.ledger
        if (state := ledger.state) is State.FRAUD:
            return "fraud", *advice.of_fraud(ledger)
        if state is State.SUSPECT:
            return "suspect", *advice.of_suspect(ledger)
        for finding in self.findings:
            if finding.is_real:
                return "suspect", finding.detail, advice.AFTER_A_FINDING
        if state is State.UNVERIFIABLE:
            return "unverifiable", *advice.of_unverifiable(ledger)
        if state is State.OK:
            fitting = next(filter(ledger.is_ok, self.models.values()))
            return "ok", *advice.of_ok(fitting)
        if self._lagging or not self.checked:
            return "unchecked", *advice.of_unchecked(
                ledger, self._lagging, self.tokens_needed
            )
        return "unchecked", *advice.of_unjudged(ledger, self.reasons)

    @property
    def _lagging(self) -> ModelRecord | None:
        records = self.models.values()
        return next((own for own in records if not self.ledger.is_ok(own)), None)


def _as_measured(result: ValidationResponse) -> ValidationResponse:
    """A bare answer whose error was measured is not unverifiable, however it fits."""
    fit = result.distance and result.distance.fit
    is_open = result.verdict is Verdict.INCONCLUSIVE
    if fit and fit.key and is_open and result.reason is not Reason.RESPONSE_REWRITTEN:
        return result.model_copy(update={"verdict": Verdict.HONEST})
    return result
