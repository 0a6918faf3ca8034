# SPDX-License-Identifier: Apache-2.0
"""Holds `usage` to the tokens. Proxies edit it, so a wrong count proves fraud only
where a signature or a pin shows that it is the executor's own."""

from collections.abc import Iterable, Iterator

from vllm_verify.differences import Difference
from vllm_verify.result import Finding, ValidationResponse
from vllm_verify.verdicts import CheckFailed, Effect, Reason
from vllm_verify.wire.choices import Usage


def miscounts(usage: Usage, positions: int) -> Iterator[Finding]:
    """The size of each is negative if too little was billed."""
    prompt, billed, total = usage
    if excess := billed - positions:
        detail = (
            f"`usage` claims {billed} completion tokens, "
            f"but the artifact has {positions}."
        )
        yield Finding(kind="billing", size=excess, detail=detail)
    if excess := total - prompt - billed:
        detail = "`usage.total_tokens` is not the sum."
        yield Finding(kind="total", size=excess, detail=detail)


def prompt_miscounts(usage: Usage | None, length: int) -> Iterator[Finding]:
    if usage and (excess := usage.prompt_tokens - length):
        detail = (
            f"`usage` claims {usage.prompt_tokens} prompt tokens, "
            f"but the prompt has {length}."
        )
        yield Finding(kind="prompt", size=excess, detail=detail)


def as_proof(miscount: Finding) -> CheckFailed:
    effect = Effect.VOCABULARY if miscount.kind == "prompt" else None
    return CheckFailed(Reason.USAGE_MISMATCH, miscount.detail, effect=effect)


def note_bill(found: Iterable[Finding], result: ValidationResponse) -> list[Difference]:
    """Where they prove nothing. They withhold `honest`, and excuse no other check."""
    found = list(found)
    result.findings += [each for each in found if each.size > 0]
    return [Difference(Reason.BILL_DIFFERS, each.detail) for each in found]
