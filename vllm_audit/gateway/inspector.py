# SPDX-License-Identifier: Apache-2.0
"""Looks at every answer, picked or not, for the faults that need no reference."""

import re
import time
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.standing.serving_findings import MOST_EXAMPLES, Seen
from vllm_audit.store.database import Database, DatabaseDown
from vllm_audit.store.verdicts import changing_standing
from vllm_verify.choices import jobs_of
from vllm_verify.judging.call_faults import of_the_calls
from vllm_verify.judging.constraints import Constraints
from vllm_verify.judging.output_cap import of_the_cap
from vllm_verify.verdicts import BadRequest, CheckFailed
from vllm_verify.wire.bare import read_bare_answer
from vllm_verify.wire.request import read_job

# While the database is down, the latest wait.
_MOST_WAITING = 10_000
_MAY_BE_CUT = re.compile(
    r'reason"\s*:\s*"(?i:[a-z_]*(?:length|max|limit|window|truncat))'
)


class Inspected(NamedTuple):
    provider: str
    model: str
    seen: Seen
    answer_id: str | None
    """If it is stored."""


def inspect(answer: AuditedAnswer, output_tokens: int = 0) -> list[Seen]:
    """For each choice. Most answers need not be read: they have no tools, and ended
    by themselves or have all the `output_tokens` that were asked for."""
    request, response = answer.request, answer.response
    is_full = output_tokens in map(request.get, answer.route.limit_fields)
    if not request.get("tools") and (
        is_full or (isinstance(response, str) and not _MAY_BE_CUT.search(response))
    ):
        return [{"output_cap": None}]
    with suppress(BadRequest, CheckFailed):  # The validator reports those.
        return list(_read(answer))
    return []


def _read(sample: AuditedAnswer) -> Iterable[Seen]:
    body = {"request": sample.request, "response": sample.response, "draw": "any"}
    job = read_job(body, sample.route)
    constraints = Constraints.of(job.sent, job.route)
    for choice in jobs_of(job):
        answer = read_bare_answer(choice.response)
        seen = {"output_cap": of_the_cap(answer, choice)}
        fault = of_the_calls(answer, constraints)
        yield seen | (
            {"tool_calls": fault} if fault or answer.message.tool_calls else {}
        )


class Inspector:
    """Keeps what was seen until it is written to the providers' standings."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._waiting: deque[Inspected] = deque(maxlen=_MOST_WAITING)
        self._examples: Counter[tuple[str, str, int]] = Counter()

    def needs_example(self, answer: AuditedAnswer, seen: list[Seen]) -> bool:
        """Whether to store it though it was not picked: a few of each kind a day."""
        day = int(time.time() // 86400)
        keys = {(answer.provider, k, day) for own in seen for k in own if own[k]}
        self._examples.update(keys)
        return any(self._examples[key] <= MOST_EXAMPLES for key in keys)

    def add(self, answer: AuditedAnswer, seen: list[Seen], stored: str | None) -> None:
        model = answer.shared_model
        self._waiting += (Inspected(answer.provider, model, s, stored) for s in seen)

    def write(self) -> None:
        batch = [self._waiting.popleft() for _ in range(len(self._waiting))]
        if not batch:
            return
        try:
            with self._db.writing() as tx:
                for name in sorted({each.provider for each in batch}):
                    with changing_standing(self._db, tx, name) as standing:
                        for own in (each for each in batch if each.provider == name):
                            standing.passing.add(own.model, own.seen, own.answer_id)
        except DatabaseDown:
            self._waiting += batch
            raise
