# SPDX-License-Identifier: Apache-2.0
"""Keeps what each passing answer has shown, until it is in a standing."""

import time
from collections import Counter, deque
from typing import NamedTuple

from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.standing.serving_findings import MOST_EXAMPLES, Seen
from vllm_audit.store.database import Database, DatabaseDown
from vllm_audit.store.verdicts import changing_standing

# While the database is down, the latest wait.
_MOST_WAITING = 10_000


class Inspected(NamedTuple):
    provider: str
    model: str
    seen: Seen
    answer_id: str | None
    """If it is stored."""


class Inspector:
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
