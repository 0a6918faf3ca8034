# SPDX-License-Identifier: Apache-2.0
"""A case of any route, with any `n`, as one chat case for each choice, and back."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import CheckFailed, Draw, Fault, Reason, Verdict
from vllm_verify.wire.bare import BareAnswer, read_bare_answer
from vllm_verify.wire.digest import bare_digest, bare_preimage, choices_preimage
from vllm_verify.wire.request import Job
from vllm_verify.wire.reshaping import reshape
from vllm_verify.wire.routes import Route
from vllm_verify.wire.signature import is_signed_by

OffLoop = Callable[..., Awaitable[Any]]

_OF_THE_BILL = {"billing", "prompt", "total"}
_GRAVEST_FIRST = Fault.EXECUTOR, Fault.UNKNOWN, Fault.VALIDATOR, None


def is_plain(job: Job) -> bool:
    return job.route is Route.CHAT and job.request.n == 1


def jobs_of(job: Job) -> list[Job]:
    """Raises CheckFailed if the response does not have the request's choices."""
    if is_plain(job):
        return [job]
    parts = reshape(job)
    if len(parts) == 1:
        return [replace(job, response=parts[0])]
    unsigned = replace(job, signature=None, public_key=None)
    return [
        replace(unsigned, request=job.request.of_choice(i, job.draw), response=part)
        for i, part in enumerate(parts)
    ]


def preimage_of_all(jobs: list[Job]) -> bytes:
    if len(jobs) > 1:
        digests = [hashlib.sha256(preimage_of_all([job])).digest() for job in jobs]
        return choices_preimage(digests)
    (job,) = jobs
    if job.draw is Draw.CONTRACT:
        return job.artifact_preimage()
    return bare_preimage(read_bare_answer(job.response), job.request.sha256)


def accept_digest(job: Job, digest: bytes, result: ValidationResponse) -> None:
    if job.owns_response and isinstance(job.response, list | dict):
        job.response.clear()  # A stream's chunks take as much memory as its body.
    result.digest = digest.hex()
    if job.signature is not None and job.public_key is not None:  # noqa: SIM102
        if not is_signed_by(digest, job.signature, job.public_key):
            raise CheckFailed(
                Reason.BAD_SIGNATURE, "The signature is not this key's, on this answer."
            )


async def validate_choices(
    job: Job,
    step: Callable[[Job], Awaitable[ValidationResponse]],
    off_loop: OffLoop = asyncio.to_thread,
) -> ValidationResponse:
    """The result on a whole response, from that of `step` on each of its choices."""
    if is_plain(job):
        return await step(job)
    whole, jobs = await off_loop(_split, job)
    return join_results(whole, await asyncio.gather(*map(step, jobs)))


def validate_choices_sync(
    job: Job, step: Callable[[Job], ValidationResponse]
) -> ValidationResponse:
    whole, jobs = _split(job)
    return join_results(whole, list(map(step, jobs)))


@contextmanager
def concluding(job: Job) -> Iterator[ValidationResponse]:
    """A new result, whose verdict is set by how the block ends."""
    result = ValidationResponse(draw=job.draw)
    with result.concluding(job.is_pinned):
        yield result


def _split(job: Job) -> tuple[ValidationResponse, list[Job]]:
    """A result for the whole, and the choices to validate: none if that is final.

    The choices share a `usage` and a signature, so all must be readable first.
    """
    with concluding(job) as whole:
        jobs = jobs_of(job)
        if len(jobs) > 1:
            accept_digest(job, hashlib.sha256(preimage_of_all(jobs)).digest(), whole)
        return whole, jobs
    return whole, []


def join_results(
    whole: ValidationResponse, results: list[ValidationResponse]
) -> ValidationResponse:
    if len(results) <= 1:
        return results[0] if results else whole
    _count_the_bill_once(results)
    worst = results[index := worst_of(results)]
    return worst.model_copy(
        update={
            "detail": worst.detail and f"Choice {index}: {worst.detail}",
            "digest": whole.digest,
            "text_checked": all(result.text_checked for result in results),
            "unchecked": sorted({name for r in results for name in r.unchecked}),
            "choices": results,
            "recording": None,
        }
    )


def _count_the_bill_once(results: list[ValidationResponse]) -> None:
    """The choices have one bill, so each has found the same excess in its share."""
    seen = set[str]()
    # A choice that was not sampled counts for nothing, so another must have the bill.
    for result in sorted(results, key=lambda own: own.reason is Reason.NOT_SAMPLED):
        for each in result.findings:
            if each.kind == "billing":
                detail = f"For all choices it billed {each.size:,} more than it gave."
                result.detail = result.detail and result.detail.replace(
                    each.detail, detail
                )
                each.detail = detail
        result.findings = [each for each in result.findings if each.kind not in seen]
        seen |= {each.kind for each in result.findings} & _OF_THE_BILL


def worst_of(results: list[ValidationResponse]) -> int:
    """The index of the first of the gravest."""
    ranks = [
        (
            result.verdict is not Verdict.FRAUD,
            _GRAVEST_FIRST.index(result.fault),
            result.reason is Reason.NOT_SAMPLED,
        )
        for result in results
    ]
    return ranks.index(min(ranks))


def read_bare_claim(job: Job, result: ValidationResponse) -> BareAnswer:
    """Fill in `digest`. An answer with no artifact has no draw to replay."""
    answer = read_bare_answer(job.response)
    accept_digest(job, bare_digest(answer, job.request.sha256), result)
    # A signed answer is judged only on what the signature covers.
    if job.signature is not None:
        return replace(answer, other_ids=[], logprobs_by_id=None)
    if answer.completion_logprobs:
        return replace(answer, logprobs=answer.completion_logprobs)
    return answer


def require_model() -> NoReturn:
    """For a validation of a bare answer that ends before Stage 2."""
    raise CheckFailed(
        Reason.DISTANCE_UNAVAILABLE,
        "An answer with no artifact has no Stage 1. Only Stage 2 can decide it.",
    )
