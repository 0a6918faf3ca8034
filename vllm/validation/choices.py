# SPDX-License-Identifier: Apache-2.0
"""A case of any route, with any `n`, as one chat case for each choice, and back."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm.entrypoints.openai.validation_sampling import Verdict
from vllm.validation.contracts import Draw
from vllm.validation.result import ValidationResponse
from vllm.validation.verdicts import Fault, Finding, Reason
from vllm.validation.wire.answer import Answer, NoWholeArtifact, read_answer
from vllm.validation.wire.bare import read_bare_answer
from vllm.validation.wire.digest import bare_preimage, choices_preimage, digest_preimage
from vllm.validation.wire.request import Case, read_case
from vllm.validation.wire.reshaping import reshape
from vllm.validation.wire.routes import Route
from vllm.validation.wire.signature import is_signed_by

_JOINED_ADVICE = (
    "The response looks like a stream that a client has joined, which loses the "
    "artifact. Save the chunks or the events, and validate those."
)
_GRAVEST_FIRST = Fault.EXECUTOR, Fault.UNKNOWN, Fault.VALIDATOR, None


def is_plain(case: Case) -> bool:
    return case.route is Route.CHAT and case.request.n == 1


def cases_of(case: Case) -> list[Case]:
    """Raises a Finding if the response does not have the request's choices."""
    if is_plain(case):
        return [case]
    parts = reshape(case)
    if len(parts) == 1:
        return [replace(case, response=parts[0])]
    unsigned = replace(case, signature=None, public_key=None)
    return [
        replace(unsigned, request=case.request.of_choice(i, case.draw), response=part)
        for i, part in enumerate(parts)
    ]


def read_whole_answer(
    case: Case, read: Callable[[Any], Answer] = read_answer
) -> Answer:
    try:
        return read(case.response)
    except NoWholeArtifact as finding:
        # Under a pin, only the request can say that there was a stream.
        request = case.request
        if request.is_streamed or (finding.looks_joined and not request.profile):
            raise Finding(Reason.INCOMPLETE_STREAM, _JOINED_ADVICE) from None
        raise


def preimage_of(body: dict) -> bytes:
    """The bytes whose SHA-256 is the digest of a validation body's answer."""
    return _preimage(cases_of(read_case(body)))


def _preimage(cases: list[Case]) -> bytes:
    if len(cases) > 1:
        digests = [hashlib.sha256(_preimage([case])).digest() for case in cases]
        return choices_preimage(digests)
    (case,) = cases
    if case.draw is Draw.CONTRACT:
        return digest_preimage(read_whole_answer(case))
    return bare_preimage(read_bare_answer(case.response), case.request.sha256)


def accept_digest(case: Case, digest: bytes, result: ValidationResponse) -> None:
    if case.owns_response and isinstance(case.response, list | dict):
        case.response.clear()  # A stream's chunks take as much memory as its body.
    result.digest = digest.hex()
    if case.signature is not None and case.public_key is not None:  # noqa: SIM102
        if not is_signed_by(digest, case.signature, case.public_key):
            raise Finding(
                Reason.BAD_SIGNATURE, "The signature is not this key's, on this answer."
            )


def split_case(case: Case) -> tuple[ValidationResponse, list[Case]]:
    """A result for the whole, and the cases to validate: none if that is final.

    The choices share a `usage` and a signature, so all must be readable first.
    """
    whole = ValidationResponse(draw=case.draw)
    with whole.concluding(is_pinned=case.request.profile is not None):
        cases = cases_of(case)
        if len(cases) > 1:
            accept_digest(case, hashlib.sha256(_preimage(cases)).digest(), whole)
        return whole, cases
    return whole, []


def join_results(
    whole: ValidationResponse, results: list[ValidationResponse]
) -> ValidationResponse:
    if len(results) <= 1:
        return results[0] if results else whole
    worst = results[index := worst_of(results)]
    return worst.model_copy(
        update={
            "detail": worst.detail and f"Choice {index}: {worst.detail}",
            "digest": whole.digest,
            "text_checked": all(result.text_checked for result in results),
            "unchecked": sorted({name for r in results for name in r.unchecked}),
            "choices": results,
        }
    )


def worst_of(results: list[ValidationResponse]) -> int:
    """The index of the first of the gravest."""
    ranks = [
        (result.verdict is not Verdict.FRAUD, _GRAVEST_FIRST.index(result.fault))
        for result in results
    ]
    return ranks.index(min(ranks))
