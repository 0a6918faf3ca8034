# SPDX-License-Identifier: Apache-2.0
"""The rule of blame: a difference between the two parties excuses only what it could
have caused, and never stops the measurement."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import NamedTuple

import numpy as np

from vllm_verify.verdicts import CheckFailed, Fault, Reason, Verdict


class Effect(Flag):
    """What a difference can change in an answer."""

    NOTHING = 0
    OMISSION = auto()
    """Some of the tokens' text is left out, or punctuated in another way."""
    WORDING = auto()
    ENDING = auto()
    TOKENS = auto()
    """The model's distribution."""
    VOCABULARY = auto()
    """Which ids there are, and how many of them the prompt has."""

    DELIVERY = OMISSION | WORDING | ENDING
    ANYTHING = DELIVERY | TOKENS | VOCABULARY


@dataclass(frozen=True)
class Difference:
    reason: Reason
    detail: str
    can_change: Effect = Effect.NOTHING
    withholds_honest: bool = True
    """Even if every check passes, because the executor ran another request."""


# What must have been different for a check to fail on an honest answer.
_EFFECTS = {
    Reason.MALFORMED_EVIDENCE: Effect.VOCABULARY,
    Reason.FINISH_MISMATCH: Effect.ENDING,
    Reason.TOKEN_NOT_ALLOWED: Effect.TOKENS,
    Reason.DISTANCE_EXCEEDED: Effect.TOKENS,
    Reason.DISTANCE_SUSPECT: Effect.TOKENS,
    Reason.DRAW_DIFFERS: Effect.TOKENS,
    Reason.DEFAULTS_DIFFER: Effect.TOKENS,
    Reason.SETTING_IGNORED: Effect.TOKENS,
}


class FailedCheck(NamedTuple):
    failure: CheckFailed
    effect: Effect

    @classmethod
    def of(cls, failure: CheckFailed) -> "FailedCheck":
        return cls(failure, _EFFECTS.get(failure.reason, Effect.NOTHING))


def excuse_for(effect: Effect, differences: Sequence[Difference]) -> Difference | None:
    return next((d for d in differences if d.can_change & effect), None)


def raise_if_fraud(
    failures: Sequence[FailedCheck], differences: Sequence[Difference]
) -> None:
    for failure, effect in failures:
        is_fraud = failure.reason.verdict is Verdict.FRAUD
        if is_fraud and not excuse_for(effect, differences):
            raise failure


def raise_gravest(
    failures: Sequence[FailedCheck], differences: Sequence[Difference]
) -> None:
    """Return only if the answer is honest."""
    raise_if_fraud(failures, differences)
    excuses = [excuse_for(failure.effect, differences) for failure in failures]
    for (failure, _), excuse in zip(failures, excuses, strict=True):
        if failure.fault is Fault.EXECUTOR and not excuse:
            raise failure
    for difference in differences:
        if difference.withholds_honest:
            raise CheckFailed(difference.reason, difference.detail)
    for (failure, _), excuse in zip(failures, excuses, strict=True):
        if excuse:
            raise CheckFailed(excuse.reason, f"{failure.detail} {excuse.detail}")
    if failures:
        raise failures[0].failure


def check_vocabulary(highest_ids: np.ndarray, vocab_size: int) -> None:
    """Nothing but ids of this vocabulary may reach a tokenizer or an engine."""
    if (is_outside := highest_ids >= vocab_size).any():
        detail = f"Position {is_outside.argmax()} has an id outside the vocabulary."
        raise CheckFailed(Reason.MALFORMED_EVIDENCE, detail)
