# SPDX-License-Identifier: Apache-2.0
"""Says in words how sure a finding is. Odds are rounded towards the weaker claim."""

import math
from typing import NamedTuple

from vllm_audit.standing.summary import Summary
from vllm_verify.display.text import counted
from vllm_verify.evidence.error_meter import ODDS
from vllm_verify.evidence.ledger import SUSPECT_LOG10_EVIDENCE

_NAMED = {12: "trillion", 9: "billion", 6: "million"}


class Sureness(NamedTuple):
    word: str
    sentence: str


def number(log10: float) -> str:
    """To one digit, and a trillion at most."""
    log10 = min(max(log10, 0), max(_NAMED)) + 1e-9
    value = int(10 ** (log10 % 1)) * 10 ** math.floor(log10)
    for power, name in _NAMED.items():
        if count := value // 10**power:
            return f"{'a' if count == 1 else count} {name}"
    return f"{value:,}"


def of_evidence(log10: float, noun: str = "provider") -> str:
    if not log10 >= 1:
        return f"An honest {noun} can easily look like this."
    return f"An honest {noun} looks this bad at most one time in {number(log10)}."


def of_state(summary: Summary) -> Sureness:
    summary = summary.deciding_upstream or summary
    ledger = summary.standing.ledger
    match summary.state:
        case "fraud" if ledger.contradictions:
            return Sureness(
                "Proved.",
                "An answer fails an exact check, which chance cannot explain.",
            )
        case "fraud":
            odds = of_evidence(-math.log10(ledger.false_fraud_bound)).rstrip(".")
            return Sureness("Very sure.", f"{odds}, if the policy covers its hardware.")
        case "suspect":
            return Sureness("Not proved.", _short_of_proof(summary))
        case "unverifiable":
            return Sureness(
                "Unknown.",
                "What cannot be checked neither proves cheating nor rules it out.",
            )
        case "ok":
            return Sureness(
                "Fairly sure.",
                f"The evidence is {ODDS:,} to 1 that its error is not much larger than "
                "an honest server's. A very close copy of the model could pass.",
            )
    if (needed := summary.tokens_needed) is None:
        return Sureness(
            "Not sure.", "There is no evidence against it, but too little for it."
        )
    tokens = counted(needed, "more token")
    return Sureness("Not sure yet.", f"It takes about {tokens} to tell.")


def _short_of_proof(summary: Summary) -> str:
    ledger = summary.standing.ledger
    if summary.doubted and ledger.is_accused:
        return "The validator that found the evidence may itself be wrong."
    if ledger.resembles:
        return "It is nearer to a cheaper model, but its hardware may be the cause."
    if any(record.accused_by for record in ledger.models.values()):
        return (
            f"The evidence is {ODDS:,} to 1 that its error is larger than an "
            "honest server's. Other hardware or settings could be the cause."
        )
    if (evidence := ledger.distance.log10_total) >= SUSPECT_LOG10_EVIDENCE:
        proof = f"Proof takes one in {number(ledger.threshold)}."
        return f"{of_evidence(evidence)} {proof}"
    return "Something does not fit, but other settings or software could be the cause."
