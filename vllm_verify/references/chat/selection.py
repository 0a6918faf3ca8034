# SPDX-License-Identifier: Apache-2.0
"""Picks the questions, and the lengths, that tell most for each token that is billed.

A token tells most where the runner-up is so close that a small error keeps the order
and a large one may well turn it. What follows such a token is often lost.
"""

from collections.abc import Iterable, Set
from typing import NamedTuple

import numpy as np

from vllm_verify.policies.noise import LOGISTIC_SCALE
from vllm_verify.references.chat import alignment
from vllm_verify.references.chat.baseline import Question
from vllm_verify.references.chat.requests import prompt_text

# In nats: an error that is honest, and one that is not, beside a quiet reference.
_SMALL, _LARGE = 0.2, 0.8
# However far behind it is, a runner-up is picked this often.
_LEAST_CHANCE = 0.004
# A request costs about as much as this many tokens of its answer.
_TOKENS_A_REQUEST = 3
_LEAST_TOKENS = 4

Pair = frozenset[str]


class Worth(NamedTuple):
    nats_a_token: float
    max_tokens: int
    pairs: set[Pair]
    """The two leaders at each of those positions."""


def worth_of(
    question: Question, noise_nats: float, used: Set[Pair] = frozenset()
) -> Worth:
    """A close call between two tokens counts once, since its errors may recur."""
    own, prompt = question.answer, prompt_text(question.request)
    if not (steps := alignment.own_steps(own)):
        return Worth(0, max(len(own.tokens), _LEAST_TOKENS), set())
    is_seen = alignment.have_come_before(own, steps, prompt)
    scores = alignment.among_their_kind(*alignment.choices(own, steps), is_seen)
    gaps, pairs = np.full(len(steps), np.inf), []
    for row, (position, _) in enumerate(steps):
        columns = np.flatnonzero(scores[row] > -np.inf)[:2]
        pairs.append(frozenset(own.top_logprobs[position][c][0] for c in columns))
        if len(columns) == 2 and pairs[-1] not in used:
            gaps[row] = -np.diff(scores[row, columns]).item()
    scale = max(noise_nats / _SMALL, 1)
    small, large = (_chance_of_turning(gaps, scale * n) for n in (_SMALL, _LARGE))
    nats = (large - small) * np.log(large * (1 - small) / (small * (1 - large)))
    reached = np.cumprod(np.r_[1, 1 - (small + large)[:-1] / 2])
    lengths = np.maximum([step.position + 1 for step in steps], _LEAST_TOKENS)
    rates = np.cumsum(nats * reached) / (lengths + _TOKENS_A_REQUEST)
    last = int(rates.argmax())
    return Worth(float(rates[last]), int(lengths[last]), set(pairs[: last + 1]))


def best_first(
    questions: Iterable[Question], noise_nats: float, used: Set[Pair] = frozenset()
) -> list[Question]:
    ranked = sorted(questions, key=lambda q: -worth_of(q, noise_nats).nats_a_token)
    rates = []
    for question in ranked:
        worth = worth_of(question, noise_nats, used)
        rates.append(worth.nats_a_token)
        used = used | worth.pairs
    return [ranked[index] for index in np.argsort(-np.array(rates), kind="stable")]


def _chance_of_turning(gaps: np.ndarray, nats: float) -> np.ndarray:
    return _LEAST_CHANCE + np.exp(-np.logaddexp(0, gaps / (LOGISTIC_SCALE * nats)))
