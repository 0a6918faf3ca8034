# SPDX-License-Identifier: Apache-2.0
"""One answer of a bundle, and what this release's judge makes of it."""

import asyncio
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, NamedTuple, Self

from vllm_audit.answers.audited import ROUTES, AuditedAnswer
from vllm_audit.bundle.archive import BadBundle
from vllm_audit.checking.lineups import as_bare
from vllm_audit.store.cases import LedgerChange
from vllm_verify.evidence.betting import judge
from vllm_verify.evidence.lines import draw_lines
from vllm_verify.evidence.pool import pooled_evidence
from vllm_verify.judging.from_recording import judge_again
from vllm_verify.policies.policy import Policy
from vllm_verify.references.call_log import NotInCallLog
from vllm_verify.result import Lines, Resemblance, ValidationResponse
from vllm_verify.verdicts import Draw, Reason, Verdict
from vllm_verify.wire.document import decode_document
from vllm_verify.wire.request import read_job

Json = dict[str, Any]
# In log10. Another machine rounds a little differently.
_TOLERANCE = 0.01
_NOT_RECORDED = "The judge asks the reference something that was not recorded for it."


class Basis(StrEnum):
    """What a verdict is repeated from."""

    LISTS = auto()
    """The reference's recorded logprobs. The whole judge runs again."""
    SCORES = auto()
    """The validator's recorded score for each token, under the contract."""
    REPLAY = auto()
    """The answer's own artifact, by the fork's Stage 1."""
    STATED = auto()
    """Nothing: it is the validator's word."""


class Repeated(NamedTuple):
    basis: Basis
    result: ValidationResponse
    difference: str | None = None
    """From the result that is stated."""


@dataclass
class BundledAnswer:
    record: Json
    """As `check` and `import` take it, with its `id`, `time` and `request_ids`."""
    number: int
    result: ValidationResponse
    entry: LedgerChange | None
    recordings: list[Json] | None
    """One for each choice. Each has the name of its policy's file."""

    def lines(self) -> list[bytes]:
        verdict = {
            "number": self.number,
            "result": self.result.model_dump(mode="json", exclude_unset=True),
            "entry": self.entry and self.entry.model_dump(mode="json"),
        }
        parts = self.record, verdict, {"choices": self.recordings}
        own = {"id": self.record["id"]}
        return [json.dumps(own | part).encode() + b"\n" for part in parts]

    @classmethod
    def of_lines(cls, lines: list[bytes]) -> Self:
        record, verdict, numbers = map(decode_document, lines)
        if not record["id"] == verdict["id"] == numbers["id"]:
            raise BadBundle("Its lines are not of one answer.")
        result = ValidationResponse.model_validate(verdict["result"])
        entry = verdict["entry"] and LedgerChange.model_validate(verdict["entry"])
        return cls(record, int(verdict["number"]), result, entry, numbers["choices"])

    @property
    def sample(self) -> AuditedAnswer:
        saved = self.record
        route, draw = ROUTES[saved["route"]], Draw(saved["draw"])
        return AuditedAnswer("", route, saved["request"], saved["response"], draw)

    def repeat(self, policies: Mapping[str, Policy | None]) -> Repeated:
        """A policy is None if the contract's scores were weighed by its format 1."""
        stated, is_contract = self.result, self.record["draw"] == Draw.CONTRACT
        own: list[Json]
        own = [x | {"policy": policies[x["policy"]]} for x in self.recordings or ()]
        if not (own and own[0]["policy"]) or (is_contract and is_proof(stated)):
            return Repeated(Basis.STATED, stated)
        body = self.record | {"per_position": True}
        try:
            fresh = self._weighed(own) if is_contract else self._judged(body, own)
            compared = fresh
            if "lineup" in own[0]:  # The fork's verdict, and then the auditor's lineup.
                compared = self._judged(as_bare(body), [x["lineup"] for x in own])
        except NotInCallLog:
            return Repeated(Basis.STATED, stated, _NOT_RECORDED)
        if len(choices_of(fresh)) == len(choices_of(compared)) == len(own):
            for ours, other, theirs in zip(
                *map(choices_of, (fresh, compared, stated)), strict=True
            ):
                ours.lineup = _controlled(other.lineup, theirs.lineup)
                _take_lines(ours, theirs)
        basis = Basis.SCORES if is_contract else Basis.LISTS
        return Repeated(basis, fresh, _difference(stated, fresh))

    def _judged(self, body: Json, recordings: list[Json]) -> ValidationResponse:
        job = read_job(body, ROUTES[self.record["route"]])
        fresh = asyncio.run(judge_again(job, recordings))
        if any(each.reason is Reason.VALIDATOR_ERROR for each in choices_of(fresh)):
            raise BadBundle("Its recorded numbers are damaged.")
        return fresh

    def _weighed(self, recordings: list[Json]) -> ValidationResponse:
        fresh = self.result.model_copy(deep=True)
        for choice, recording in zip(choices_of(fresh), recordings, strict=True):
            if not (choice.distance and (scores := choice.distance.positions)):
                raise BadBundle("It has no scores.")
            judged = judge(scores, recording["policy"])
            choice.distance.log10_evidence, choice.lineup = judged.log10_evidence, []
            if choice.verdict is Verdict.FRAUD:
                choice.verdict = judged.verdict
        return fresh


def choices_of(result: ValidationResponse) -> list[ValidationResponse]:
    return result.choices or [result]


def is_proof(result: ValidationResponse) -> bool:
    return bool({*_frauds(result)} - {None, Reason.DISTANCE_EXCEEDED})


def _frauds(result: ValidationResponse) -> list[str | None]:
    """The auditor may withhold an `honest`, but it gives no `fraud` of its own."""
    own = choices_of(result)
    return [str(x.reason) if x.verdict is Verdict.FRAUD else None for x in own]


def _difference(stated: ValidationResponse, fresh: ValidationResponse) -> str | None:
    if fresh.digest != stated.digest:
        return "Its request or response is not the one that was judged."
    if _frauds(fresh) != _frauds(stated):
        return f"It is stated to be {stated.verdict}, and is now {fresh.verdict}."
    ours, theirs = list(_figures(fresh)), list(_figures(stated))
    if len(ours) != len(theirs) or not all(
        math.isclose(*pair, rel_tol=1e-3, abs_tol=_TOLERANCE)
        for pair in zip(ours, theirs, strict=True)
    ):
        return "It does not give the evidence that is stated."
    return None


def _figures(result: ValidationResponse) -> Iterator[float]:
    """All that a standing adds up."""
    for choice in choices_of(result):
        yield from (finding.size for finding in choice.findings)
        yield from (entry.log10_evidence for entry in choice.lineup)
        if report := choice.distance:
            yield from (report.log10_evidence, pooled_evidence(report))
            for found in report.fit.errors.values() if report.fit else ():
                yield from (value / 10 for value in found.of_sizes)  # They are rounded.


def _controlled(
    fresh: list[Resemblance], stated: list[Resemblance]
) -> list[Resemblance]:
    """A control rests on other answers, so it is taken as stated."""
    found = {entry.name: entry for entry in fresh}
    kept = []
    for each in stated:
        if each.problem:
            kept.append(each)
        elif own := found.get(each.name):
            kept.append(own.model_copy(update={"control": each.control}))
    return kept


def _take_lines(fresh: ValidationResponse, stated: ValidationResponse) -> None:
    """So do the lines. Those that are stated can only leave more in doubt."""
    report, theirs = fresh.distance, stated.distance and stated.distance.fit
    if report and report.fit and theirs:
        report.fit.reference_nats = theirs.reference_nats
        both = (own := draw_lines(report)), theirs.lines or own
        report.fit.lines = Lines(
            ok_below=min(lines.ok_below for lines in both),
            suspect_above=max(lines.suspect_above for lines in both),
        )
