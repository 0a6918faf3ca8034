# SPDX-License-Identifier: Apache-2.0
"""Adds up the faults in how a provider serves each model, such as a prompt that it
cuts. They prove no fraud."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pydantic import BaseModel

from vllm_audit.standing.billing_findings import ProviderFinding
from vllm_verify.display.text import counted, printable
from vllm_verify.evidence.alarm import Alarm
from vllm_verify.evidence.ledger import KEPT, MAX_MODELS
from vllm_verify.judging.call_faults import CALL_FAULTS
from vllm_verify.result import Finding, ValidationResponse

MOST_EXAMPLES = 3
_MOST_CAUSES = 8
_LOG10_EVIDENCE, _MOST_LOG10_AN_ANSWER, _MOST_WEALTH = 3, 3, 1e5
# Another model now and then fits another prompt by chance.
_BESIDE_AN_ERROR = 3, 0.1

Seen = Mapping[str, Finding | None]
"""Each kind that one answer could have shown, with its finding if it did."""


class _Rule(NamedTuple):
    sentence: str
    shown_from: int = 1
    """Recent answers."""
    real_from: tuple[int, float] | None = None
    """Recent answers that are the provider's fault, and their share."""
    is_bet: bool = False
    """Chance can cause it too, so it takes its answers' evidence to show it."""


_DROPPED = "In {rate} of its answers, about {tokens} of the prompt are missing. {cause}"
# The same kind, from answers that cannot show it one by one.
_POOLED = "prompt_dropped pooled"
_RULES = {
    "prompt_dropped": _Rule(_DROPPED, real_from=(2, 0)),
    _POOLED: _Rule(_DROPPED, real_from=(2, 0), is_bet=True),
    "prompt_short": _Rule(
        "In {rate} of its answers it counts at least {tokens} fewer than the prompt "
        "has. It may have cached them, or dropped them.",
        shown_from=2,
    ),
    "setting_ignored": _Rule("{cause} That was seen in {rate} of its answers."),
    "other_answer": _Rule(
        "{rate} of its answers are to another question, as from a faulty cache.",
        shown_from=2,
        real_from=(3, 0.02),
    ),
    "stray_tokens": _Rule(
        "{rate} of its answers have a token that the model all but rules out.",
        real_from=(2, 0),
        is_bet=True,
    ),
    "output_cap": _Rule(
        "It cuts answers at {cause}. That ended {rate} of them.",
        shown_from=2,
        real_from=(5, 0.1),
    ),
    "tool_calls": _Rule(
        "Of its answers that call a tool, {causes}.", shown_from=3, real_from=(3, 0.1)
    ),
}
_SIZED_BY_RATE = "other_answer", "setting_ignored", "stray_tokens", "tool_calls"


class _Cause(BaseModel):
    """Recent sums."""

    answers: float = 0.0
    size: float = 0.0
    is_providers: bool = False
    may_be_chance: bool = False


class Tally(BaseModel):
    """Of one kind, for one model."""

    answers: float = 0.0
    """The recent ones that could have shown it."""
    causes: dict[str, _Cause] = {}
    """The commonest first."""
    examples: list[str] = []
    alarm: Alarm | None = None

    def add(self, finding: Finding | None, answer_id: str | None) -> None:
        self.answers = KEPT * self.answers + 1
        for cause in self.causes.values():
            cause.answers, cause.size = KEPT * cause.answers, KEPT * cause.size
        kept = [(n, c) for n, c in self.causes.items() if c.answers > 0.1]
        causes = dict(kept[:_MOST_CAUSES])
        if finding:
            own = causes.setdefault(finding.cause or "", _Cause())
            own.answers, own.size = own.answers + 1, own.size + finding.size
            own.is_providers = bool(finding.is_providers)
            own.may_be_chance = finding.log10_evidence is not None
            if answer_id and answer_id not in self.examples:
                self.examples = [answer_id, *self.examples][:MOST_EXAMPLES]
        self.causes = dict(sorted(causes.items(), key=lambda c: -c[1].answers))

    def bet(self, finding: Finding | None) -> None:
        self.alarm = alarm = self.alarm or Alarm.early()
        evidence = finding.log10_evidence or 0 if finding else -math.inf
        alarm.add(min(evidence, _MOST_LOG10_AN_ANSWER), _LOG10_EVIDENCE)
        # So that it can recover from a bad hour. To give up wealth raises no alarm.
        alarm.wealth = [min(held, _MOST_WEALTH) for held in alarm.wealth]

    def figures(self, kind: str) -> tuple[float, float, dict[str, float]]:
        """Its size, its rate, and the rate of each cause."""
        causes = self._causes(kind)
        rates = {name: own.answers / self.answers for name, own in causes.items()}
        size = rate = sum(rates.values())
        if causes and kind not in _SIZED_BY_RATE:
            size = round(sum(c.size for c in causes.values()) / (rate * self.answers))
        rounded = {name: round(own, 3) for name, own in rates.items() if name}
        return round(size, 3), round(rate, 3), rounded

    def _causes(self, kind: str) -> dict[str, _Cause]:
        # A cap is one length. Other cuts may be at the end of the context.
        most = 1 if kind == "output_cap" else None
        return dict([*self.causes.items()][:most])

    def finding(self, kind: str, is_accused: bool) -> ProviderFinding | None:
        rule, causes = _RULES[kind], self._causes(kind).values()
        answers = sum(own.answers for own in causes)
        blamed = sum(own.answers for own in causes if own.is_providers)
        least = 2 if any(own.may_be_chance for own in causes) else 1
        is_shown = self._reaches(answers, max(rule.shown_from, least))
        is_real = bool(rule.real_from and self._reaches(blamed, *rule.real_from))
        if kind == "tool_calls":
            is_shown |= self._reaches(blamed, 1)
        elif is_accused and kind in ("prompt_dropped", "setting_ignored"):
            is_shown = self._reaches(answers, *_BESIDE_AN_ERROR)
        elif rule.is_bet:
            is_shown &= bool(self.alarm and self.alarm.is_raised)
            is_shown &= not (is_accused and kind == _POOLED)
        if not is_shown:
            return None
        size, rate, rates = self.figures(kind)
        detail = rule.sentence.format(
            rate=_percent(rate),
            tokens=counted(round(size), "token"),
            cause=next(iter(rates), ""),
            causes=", ".join(
                f"{_percent(own)} have {CALL_FAULTS.get(name)}"
                for name, own in rates.items()
            ),
        )
        kind = kind.removesuffix(" pooled")
        return ProviderFinding(kind, size, detail, is_real, rate, rates, self.examples)

    def _reaches(self, answers: float, least: int, share: float = 0) -> bool:
        """A recent sum has always faded a little."""
        return answers >= max(least - 0.5, share * self.answers)


class ServingFindings(BaseModel):
    models: dict[str, dict[str, Tally]] = {}
    """By the validators' name for each, with the latest last."""

    def add(
        self, model: str, seen: Seen, answer_id: str | None, is_fresh: bool = True
    ) -> None:
        """An answer that is not fresh may repeat an earlier one's luck."""
        tallies = self.models.pop(model := printable(model), {})
        self.models = dict([*self.models.items(), (model, tallies)][-MAX_MODELS:])
        for kind, finding in seen.items():
            tallies.setdefault(kind, Tally()).add(finding, answer_id)
            if is_fresh and _RULES[kind].is_bet:
                tallies[kind].bet(finding)

    def findings(self, is_accused: bool = False) -> Iterator[ProviderFinding]:
        for model, tallies in self.models.items():
            for kind, tally in tallies.items():
                if tally.causes and (found := tally.finding(kind, is_accused)):
                    yield found._replace(model=model)


def scored_in(result: ValidationResponse) -> Seen:
    found = {each.kind: each for each in result.findings}
    kinds = (kind for kind in _RULES if kind not in ("output_cap", "tool_calls"))
    pooled = result.distance.other_prompt if result.distance else None
    if (named := found.get("prompt_dropped")) and named.log10_evidence:
        pooled = named
    return {kind: found.get(kind) for kind in kinds} | {_POOLED: pooled}


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else f"{share:.1%}"
