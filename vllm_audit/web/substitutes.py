# SPDX-License-Identifier: Apache-2.0
"""How a provider, or one answer, stands to each suspect of the lineup."""

from typing import NamedTuple

from vllm_audit.web import odds
from vllm_verify.evidence.ledger import Ledger
from vllm_verify.evidence.lineup import Likeness
from vllm_verify.result import Resemblance

_NO_CONTROL = "That is no proof until a `trusted` provider has passed the same test."


class Line(NamedTuple):
    name: str
    tone: str
    label: str
    sentence: str = ""


def of_provider(ledger: Ledger) -> list[Line]:
    """The nearest first."""
    ordered = sorted(ledger.lineup.items(), key=lambda item: -item[1].log10_total)
    return [Line(name, *_of_likeness(likeness)) for name, likeness in ordered]


def of_answer(lineup: list[Resemblance]) -> list[Line]:
    ordered = sorted(lineup, key=lambda entry: -entry.log10_evidence)
    return [Line(entry.name, *_of_entry(entry)) for entry in ordered]


def _of_likeness(likeness: Likeness) -> tuple[str, str, str]:
    sentence = _odds(likeness.log10_total, likeness.control)
    if likeness.is_named:
        return "fraud" if likeness.convicts else "suspect", "resembles it", sentence
    if likeness.is_doubtful:
        return "suspect", "leans toward it", sentence
    if likeness.problem:
        return "none", "not compared", likeness.problem
    if likeness.is_ruled_out:
        return "ok", "ruled out", "Recent answers are nearer to the real model."
    return "none", "not ruled out yet", "It takes more tokens to tell the two apart."


def _of_entry(entry: Resemblance) -> tuple[str, str, str]:
    if entry.problem:
        return "none", "not compared", entry.problem
    if entry.log10_evidence >= 1:
        return "suspect", "nearer to it", _odds(entry.log10_evidence, entry.control)
    if sum(passage.log10_support for passage in entry.passages) >= 1:
        return "ok", "nearer to the real model", ""
    return "none", "too close to tell", ""


def _odds(log10_evidence: float, control: str) -> str:
    sentence = f"The odds are {odds.number(log10_evidence)} to 1."
    return sentence if control == "sound" else f"{sentence} {_NO_CONTROL}"
