# SPDX-License-Identifier: Apache-2.0
"""One answer of a bundle, and how far its verdict can be repeated."""

import asyncio
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, Self

from vllm_audit.answers.audited import ROUTES, AuditedAnswer
from vllm_audit.bundle.archive import BadBundle
from vllm_audit.checking.lineups import as_bare
from vllm_audit.standing.provider import Standing
from vllm_audit.store.cases import LedgerChange, log10_totals
from vllm_verify.evidence.betting import judge
from vllm_verify.evidence.ledger import Ledger
from vllm_verify.judging.from_recording import judge_again
from vllm_verify.policies.chosen import read_choice
from vllm_verify.result import Resemblance, ValidationResponse
from vllm_verify.verdicts import BadRequest, Draw, Reason, Verdict
from vllm_verify.wire.document import decode_document
from vllm_verify.wire.request import read_job
from vllm_verify.wire.routes import Route

Json = dict[str, Any]
# In log10. Another machine rounds a little differently.
_TOLERANCE = 0.01


@contextmanager
def reading() -> Iterator[None]:
    """Anyone may have written the lines, so they may hold anything."""
    try:
        yield
    except BadRequest as error:
        raise BadBundle(str(error)) from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise BadBundle("It is not in the form of a bundle.") from None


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


@dataclass
class BundledAnswer:
    record: Json
    """As `check` and `import` take it, with its `id`, `time` and `request_ids`."""
    number: int
    result: ValidationResponse
    entry: LedgerChange | None
    recordings: list[Json] | None
    """One for each choice."""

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
    def is_proof(self) -> bool:
        return bool({*_frauds(self.result)} - {None, Reason.DISTANCE_EXCEEDED})

    def repeat(
        self, policies: dict[str, Json], seen: set[str], is_older: bool = False
    ) -> Basis:
        """It raises BadBundle unless the result, and what that did to the ledger, come
        out as stated. `seen` has the keys of the answers before, and gets its own.
        Where an older ledger added other evidence, that is taken as stated only."""
        stated, (basis, fresh) = self.result, self._judged(policies)
        if fresh.digest != stated.digest:
            raise BadBundle("Its request or response is not the one that was judged.")
        if _frauds(fresh) != _frauds(stated):
            raise BadBundle("Its verdict is not the one that is stated.")
        if self.entry and not self.entry.is_left_out:
            seen.update(self.entry.repeats)
            after = self._pooled(self.entry.before, fresh, seen)
            ours, theirs = log10_totals(after), log10_totals(self.entry.after)
            if ours.keys() != theirs.keys() or not all(
                math.isclose(ours[name], theirs[name], abs_tol=_TOLERANCE)
                for name in ours
            ):
                if is_older:
                    return Basis.STATED
                raise BadBundle("It does not add the evidence that is stated.")
        return basis

    def _judged(self, policies: dict[str, Json]) -> tuple[Basis, ValidationResponse]:
        is_contract = self.record["draw"] == Draw.CONTRACT
        if not self.recordings or (is_contract and self.is_proof):
            return Basis.STATED, self.result
        own = [each | {"policy": policies[each["policy"]]} for each in self.recordings]
        if is_contract and own[0]["policy"]["format"] == 1:  # Its bets are gone.
            return Basis.STATED, self.result
        body = self.record | {"per_position": True}
        fresh = self._weighed(own) if is_contract else self._judged_again(body, own)
        compared = fresh
        if "lineup" in own[0]:  # The fork's verdict, and then the auditor's lineup.
            compared = self._judged_again(as_bare(body), [x["lineup"] for x in own])
        for choice, other, stated in zip(
            *map(_choices, (fresh, compared, self.result)), strict=True
        ):
            choice.lineup = _controlled(other.lineup, stated.lineup)
        return Basis.SCORES if is_contract else Basis.LISTS, fresh

    def _judged_again(self, body: Json, recordings: list[Json]) -> ValidationResponse:
        job = read_job(body, Route(f"/v1/{self.record['route']}"))
        return asyncio.run(judge_again(job, recordings))

    def _weighed(self, recordings: list[Json]) -> ValidationResponse:
        fresh = self.result.model_copy(deep=True)
        for choice, recording in zip(_choices(fresh), recordings, strict=True):
            if not (choice.distance and (scores := choice.distance.positions)):
                raise BadBundle("It has no scores.")
            judged = judge(scores, read_choice(recording["policy"]))
            choice.distance.log10_evidence, choice.lineup = judged.log10_evidence, []
            if choice.verdict is Verdict.FRAUD and judged.verdict is not Verdict.FRAUD:
                raise BadBundle("Its scores do not show fraud.")
        return fresh

    def _pooled(
        self, before: Ledger, result: ValidationResponse, seen: set[str]
    ) -> Ledger:
        def is_new(key: bytes) -> bool:
            was_seen = key.hex() in seen
            seen.add(key.hex())
            return not was_seen

        saved = self.record
        route, draw = ROUTES[saved["route"]], Draw(saved["draw"])
        answer = AuditedAnswer("", route, saved["request"], saved["response"], draw)
        standing = Standing(ledger=before.model_copy(deep=True))
        standing.add(answer, result, is_new)
        return standing.ledger


def _choices(result: ValidationResponse) -> list[ValidationResponse]:
    return result.choices or [result]


def _frauds(result: ValidationResponse) -> list[str | None]:
    """The auditor may withhold an `honest`, but it gives no `fraud` of its own."""
    return [
        str(x.reason) if x.verdict is Verdict.FRAUD else None for x in _choices(result)
    ]


def _controlled(
    fresh: list[Resemblance], stated: list[Resemblance]
) -> list[Resemblance]:
    """A control rests on other answers, so it is taken as stated."""
    found = {entry.name: entry for entry in fresh}
    return [
        each
        if each.problem
        else found[each.name].model_copy(update={"control": each.control})
        for each in stated
    ]
