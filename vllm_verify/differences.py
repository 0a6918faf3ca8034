# SPDX-License-Identifier: Apache-2.0
"""The rule of blame: a difference between the two parties excuses only what it could
have caused, and never stops the measurement."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vllm_verify.verdicts import CheckFailed, Effect, Fault, Reason, Verdict


@dataclass(frozen=True)
class Difference:
    reason: Reason
    detail: str
    can_change: Effect = Effect.NOTHING
    withholds_honest: bool = True
    """Even if every check passes, because the executor ran another request."""


def excuse_for(effect: Effect, differences: Sequence[Difference]) -> Difference | None:
    return next((d for d in differences if d.can_change & effect), None)


def raise_if_fraud(
    failures: Sequence[CheckFailed], differences: Sequence[Difference]
) -> None:
    for failure in failures:
        is_fraud = failure.reason.verdict is Verdict.FRAUD
        if is_fraud and not excuse_for(failure.effect, differences):
            raise failure


def raise_gravest(
    failures: Sequence[CheckFailed], differences: Sequence[Difference]
) -> None:
    """Return only if the answer is honest."""
    raise_if_fraud(failures, differences)
    excuses = [excuse_for(failure.effect, differences) for failure in failures]
    for failure, excuse in zip(failures, excuses, strict=True):
        if failure.fault is Fault.EXECUTOR and not excuse:
            raise failure
    for difference in differences:
        if difference.withholds_honest:
            raise CheckFailed(difference.reason, difference.detail)
    for failure, excuse in zip(failures, excuses, strict=True):
        if excuse:
            raise CheckFailed(excuse.reason, f"{failure.detail} {excuse.detail}")
    if failures:
        raise failures[0]


def check_vocabulary(highest_ids: np.ndarray, vocab_size: int) -> None:
    """Nothing but ids of this vocabulary may reach a tokenizer or an engine."""
    if (is_outside := highest_ids >= vocab_size).any():
        detail = f"Position {is_outside.argmax()} has an id outside the vocabulary."
        raise CheckFailed(Reason.MALFORMED_EVIDENCE, detail)


def check_context(length: int, context: int | None, is_pinned: bool) -> None:
    if context and length > context:
        # A profile fixes the context, so the executor's was no longer.
        raise CheckFailed(
            Reason.FINISH_MISMATCH if is_pinned else Reason.LIMIT_EXCEEDED,
            f"The prompt and answer are longer than this server's {context} tokens.",
        )
