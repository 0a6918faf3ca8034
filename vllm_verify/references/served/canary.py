# SPDX-License-Identifier: Apache-2.0
"""A fixed text whose scores show that a reference is sound, and still the same."""

import logging

import numpy as np

from vllm_verify.references import is_whole
from vllm_verify.references.served.connection import (
    NotServed,
    ReferenceFailed,
    Unusable,
)
from vllm_verify.references.served.scorer import Method, ScoredPrompt, Scorer
from vllm_verify.wire.logprobs import LOGPROB_FLOOR, LogprobTable

logger = logging.getLogger(__name__)

# It is odd on purpose: models differ most where they are unsure.
TEXT = (
    "The harbour master kept a ledger of walnut storms, and every ninth page said "
    "def tide(x): return x % 7. Nobody knew why Lisbon hummed"
)
_CONTINUED_AT = 4, 7, 11, 16
# How far below the top of the list a greedy token may be, by noise or a penalty.
_NEAR_TOP = 1.0
_SENDS_EVERY_ROW = (
    "The reference sends logprobs for every token of a long prompt, which is slow. If "
    "it runs vLLM, start it with --enable-scale-out, and only the answer's are fetched."
)


class Canary:
    def __init__(self, scorer: Scorer, tokens: list[int], tolerance: float) -> None:
        """`tolerance` is the mean error, in nats, that two scorings may have."""
        self._scorer, self._tolerance = scorer, tolerance
        self.passage = ScoredPrompt(tokens)
        self._first: LogprobTable | None = None
        self._drift = 0.0
        self._can_skip: bool | None = None
        self._has_advised = False

    async def examine(self) -> None:
        """The first time that it passes, its scores are kept for `compare`."""
        (rows,) = await self._scorer.score(self.passage)
        if self._first is not None:
            self.compare(rows)
        masses = np.exp(rows.logprobs).sum(1)
        if rows.token.min() <= LOGPROB_FLOOR or masses.min() > 0.999:
            raise ReferenceFailed(
                "does not give raw logprobs: it has cut the unlikely tokens."
            )
        (cooler,) = await self._scorer.score(self.passage, temperature=0.5)
        if _error(rows, cooler) > self._tolerance:
            (again,) = await self._scorer.score(self.passage)
            if (error := _error(rows, again)) > self._tolerance:
                raise Unusable(f"does not agree with itself: {self._by(error)}.")
            raise ReferenceFailed(
                "does not give raw logprobs: they change with `temperature`."
            )
        await self._check_continuations(rows)
        self._first, self._can_skip = self._first or rows, None

    async def can_skip(self) -> bool:
        """Whether the server can leave out a prompt's rows, and give the same others.
        It is tried again after each examination, since a restart may change it."""
        assert self._first is not None
        if (method := self._scorer.dialect.method) is Method.ECHO:
            return False
        if self._can_skip is None:
            half = self.passage._replace(start=len(self.passage.tokens) // 2)
            expected = LogprobTable(*(each[half.start - 1 :] for each in self._first))
            try:
                (rows,) = await self._scorer.score(half, skips=True)
                self._can_skip = _error(expected, rows) <= self._tolerance
            except NotServed:
                raise
            except ReferenceFailed:
                self._can_skip = False
        if method is Method.PROMPT_LOGPROBS and not (
            self._can_skip or self._has_advised
        ):
            self._has_advised = True
            logger.warning(_SENDS_EVERY_ROW)
        return self._can_skip

    def compare(self, rows: LogprobTable) -> None:
        assert self._first is not None
        self._drift = error = _error(self._first, rows)
        if error > self._tolerance:
            raise ReferenceFailed(
                f"has changed its model since the start: {self._by(error)}."
            )

    def hold_to(self, tolerance: float) -> None:
        """Of the last comparison, for an answer whose policy is not the usual one."""
        if self._drift > tolerance:
            by = self._by(self._drift, tolerance)
            raise ReferenceFailed(
                f"is noisier than the chosen policy allows for: {by}."
            )

    def _by(self, error: float, tolerance: float | None = None) -> str:
        return (
            f"its logprobs of one text differ by {error:.2f} nats, "
            f"and {tolerance or self._tolerance:.2f} are allowed"
        )

    async def _check_continuations(self, rows: LogprobTable) -> None:
        """Lists that belong to the neighbouring position fail this."""
        agreements = []
        for end in _CONTINUED_AT:
            ids, logprobs = rows.ids[end - 1], rows.logprobs[end - 1]
            likeliest = ids[(ids >= 0) & (logprobs >= logprobs[0] - _NEAR_TOP)]
            texts = await self._scorer.tokenizer.texts(likeliest.tolist())
            text = await self._scorer.next_text(self.passage.tokens[:end])
            if texts and is_whole(text):
                agreements.append(text.strip() in map(str.strip, texts))
        if 2 * sum(agreements) <= len(agreements):
            raise ReferenceFailed(
                "does not generate the tokens that it lists first. Its logprobs may be "
                "off by one position, or the tokenizer may be another model's."
            )


def _error(first: LogprobTable, second: LogprobTable) -> float:
    """Of the tokens' own logprobs, or of those that both list, whichever is more."""
    is_same = first.ids[:, :, None] == second.ids[:, None]
    row, ours, theirs = np.nonzero(is_same & (second.ids[:, None] >= 0))
    if 2 * len(row) < (first.ids >= 0).sum():
        return max(1.0, float(np.abs(first.token - second.token).mean()))
    listed = first.logprobs[row, ours] - second.logprobs[row, theirs]
    errors = first.token - second.token, listed
    return max(float(np.abs(each).mean()) for each in errors if len(each))
