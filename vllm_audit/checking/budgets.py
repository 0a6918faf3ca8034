# SPDX-License-Identifier: Apache-2.0
"""Makes a reference's budget last the day, by picking the answers that it scores.

While spending keeps to its pace, every answer is scored. Past that, each has a chance,
which falls as spending runs further ahead. Three quarters of the picks go by the tokens
that an answer has for its cost. The others are blind to cost, so dear answers get some.
"""

import asyncio
import random
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from vllm_audit.store.database import Database, DatabaseDown
from vllm_audit.store.reference_budget import add_tokens
from vllm_verify.references.served.budget import DAY_SECONDS, Budget
from vllm_verify.references.served.connection import NotServed, OverBudget
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import CheckFailed, Reason

MOST_CHOICES = 2
# Shares of the budget. The pace starts the day at the first, and ends it at twice that.
_FIRST_PACE, _HALVES_EVERY = 0.4, 0.02
# An answer that costs more than this share has little chance once any are left out.
_TOO_DEAR = 0.1
_BLIND_SHARE, _KEPT = 0.25, 0.999
_SECRET = secrets.token_hex()


@dataclass
class _Draw:
    """Each try at an answer has the same, so an outage does not lower its chance."""

    seed: str
    is_admitted: bool = False
    """Then all else that its verdict needs is bought too."""


_draw: ContextVar[_Draw | None] = ContextVar("draw", default=None)


@contextmanager
def sampling(answer_id: str) -> Iterator[None]:
    """Outside of this, every choice of every answer is scored."""
    token = _draw.set(_Draw(_SECRET + answer_id))
    try:
        yield
    finally:
        _draw.reset(token)


def is_left_out(result: ValidationResponse) -> bool:
    return all(each.reason is Reason.NOT_SAMPLED for each in result.choices or [result])


class StoredBudget(Budget):
    """All workers of a database share it."""

    def __init__(self, db: Database, name: str, limit: int | None) -> None:
        super().__init__(limit)
        self._db, self._name = db, name

    async def add(self, tokens: int) -> int:
        try:
            return await asyncio.to_thread(add_tokens, self._db, self._name, tokens)
        except DatabaseDown:
            problem = "is sent nothing while its tokens cannot be counted."
            raise NotServed(problem) from None


class PacedBudget(StoredBudget):
    _recent_cost = _recent_scored = 0.0

    async def admit(self, cost: int, scored: int, choice: int = 0, n: int = 1) -> None:
        if (draw := _draw.get()) is None or self.limit is None:
            return
        own, picks = random.Random(draw.seed), min(n, MOST_CHOICES)
        number = own.random()
        if choice not in own.sample(range(n), picks):
            raise CheckFailed(
                Reason.NOT_SAMPLED,
                f"It was not among the {picks} of {n} choices that were picked at "
                "random to be scored.",
            )
        if not draw.is_admitted:
            await self._pick(number, picks * cost, picks * scored, self.limit)
            draw.is_admitted = True

    async def _pick(self, number: float, cost: int, scored: int, limit: int) -> None:
        # With its own cost, so that a dear answer seldom leaves the next no chance.
        spent = (await self.add(0) + cost) / limit
        ahead = spent - _FIRST_PACE * (1 + time.time() / DAY_SECONDS % 1)
        self._recent_cost = _KEPT * self._recent_cost + cost
        self._recent_scored = _KEPT * self._recent_scored + scored
        worth = scored / cost * self._recent_cost / self._recent_scored
        weight = 1 + worth * (1 - _BLIND_SHARE) / _BLIND_SHARE
        if number < weight * 0.5 ** (ahead / _HALVES_EVERY):
            return
        if cost > _TOO_DEAR * limit:
            raise CheckFailed(
                Reason.LIMIT_EXCEEDED,
                f"To score it takes {cost:,} tokens, which is too much of the "
                f"reference's `daily_budget` of {limit:,}.",
            )
        if spent <= 1:  # Or it has had no chance, and waits for the next day's.
            raise CheckFailed(Reason.NOT_SAMPLED, "It was left out to save the budget.")
        raise OverBudget(cost, limit)
