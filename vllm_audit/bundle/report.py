# SPDX-License-Identifier: Apache-2.0
"""The page of a bundle, for a provider's engineer who has never heard of us. It has no
prompt, and only single tokens of the answers to a user."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vllm_audit.answers.differences import Bill, OtherToken, bill_of, other_tokens
from vllm_audit.answers.transcript import Transcript, as_text
from vllm_audit.bundle.answer import BundledAnswer, choices_of, is_proof
from vllm_audit.bundle.archive import Manifest
from vllm_audit.bundle.review import Review
from vllm_audit.standing.error_picture import error_picture
from vllm_audit.standing.provider import Standing
from vllm_audit.standing.summary import Summary
from vllm_verify.display.html import templates_in
from vllm_verify.policies.stated import needs_trust
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import Fault

_MOST_LEADING = 6
_templates = templates_in(Path(__file__).parent / "templates")


class Exhibit(NamedTuple):
    """What is shown of an answer."""

    time: str
    request_ids: list[str]
    model: str
    result: ValidationResponse
    """Its worst choice's, without the scores."""
    kinds: set[str]
    bill: Bill | None
    tokens: int
    others: list[OtherToken]
    evidence: float

    def faults(self, kinds: set[str]) -> tuple[bool, ...]:
        """The most telling first, where the provider has these findings."""
        is_faulty = self.result.fault not in (None, Fault.VALIDATOR)
        return is_proof(self.result), bool(self.kinds & kinds), is_faulty


def exhibit_of(answer: BundledAnswer) -> Exhibit:
    record, result = answer.record, answer.result
    choices = choices_of(result)
    reports = [each.distance for each in choices if each.distance]
    scores = [each.positions for each in reports if each.positions]
    return Exhibit(
        time=record["time"],
        request_ids=record["request_ids"],
        model=as_text(record["request"].get("model")),
        result=result.model_copy(update={"distance": None, "choices": None}),
        kinds={finding.kind for each in choices for finding in each.findings},
        bill=bill_of(result, Transcript.of(answer.sample)),
        tokens=sum(len(each.text) for each in scores),
        others=[token for each in scores for token in other_tokens(each)],
        evidence=max((each.log10_evidence for each in reports), default=0),
    )


def render(
    name: str, case: Manifest, review: Review, standing: Standing, shown: list[Exhibit]
) -> str:
    """`name` is that of the zip."""
    real = [finding for finding in standing.findings if finding.is_real]
    # An overcharge for the prompt has another name in one answer.
    kinds = {finding.kind.removesuffix("_billing") for finding in real}
    faulty = [each for each in shown if any(each.faults(kinds))] or list(shown)
    faulty.sort(key=lambda each: (each.faults(kinds), each.evidence), reverse=True)
    return _templates.get_template("report.html").render(
        case=case,
        review=review,
        standing=standing,
        real=real,
        exhibits=shown,
        faulty=faulty[:_MOST_LEADING],
        is_of_model=standing.ledger.is_accused,
        picture=error_picture(Summary(case.provider, standing)),
        commands=list(_commands(name, review)),
    )


def _commands(name: str, review: Review) -> Iterator[str]:
    """Offline, and then with the reader's own servers."""
    check = f"vllm-audit check {shlex.quote(name)}"
    if any(map(needs_trust, review.policies.values())):
        check += " --trust-policy"
    yield check
    if any(row.is_contract for row in review.rows):
        yield f'{check} --url "$SERVER" --model "$MODEL"'
        return
    check += ' --reference "$SERVER" --reference-model "$MODEL"'
    if suspect := review.standing.ledger.resembles:
        check += f' --suspect {shlex.quote(suspect)}="$OTHER_SERVER"'
    yield check
