# SPDX-License-Identifier: Apache-2.0
"""A case with the contract's seeds and artifacts, which only the fork knows."""

from dataclasses import replace
from typing import Any

from vllm.v1.sample.deterministic_utils import derive_chain_bound_seed
from vllm.validation.seeds import derive_choice_seed
from vllm.validation.wire.answer import ContractAnswer, NoWholeArtifact, read_answer
from vllm.validation.wire.answer_digest import digest_preimage
from vllm.validation.wire.artifact import stated_precision_bits
from vllm.validation.wire.positions import decode_packed
from vllm_verify.choices import jobs_of, preimage_of_all
from vllm_verify.verdicts import BadRequest, CheckFailed, Draw, Reason
from vllm_verify.wire.request import Job, SentRequest, read_job, read_request
from vllm_verify.wire.routes import Route

_JOINED_ADVICE = (
    "The response looks like a stream that a client has joined, which loses the "
    "artifact. Save the chunks or the events, and validate those."
)


class ContractRequest(SentRequest):
    """Under the contract, `base_seed` is the very seed of the draw."""

    def of_choice(self, index: int, draw: Draw = Draw.CONTRACT) -> SentRequest:
        if draw is not Draw.CONTRACT:
            return super().of_choice(index, draw)
        first = derive_chain_bound_seed(self.seed, self.inference_id)
        return replace(self, choice=index, base_seed=derive_choice_seed(first, index))


class ContractJob(Job):
    decode = staticmethod(decode_packed)

    @staticmethod
    def read(body: Any, route: Route | None = None) -> Job:
        """Read a decoded request body of the endpoint, or raise BadRequest."""
        job = read_job(body, route)
        return ContractJob(**vars(replace(job, request=_bound(job.request, job.draw))))

    def artifact_preimage(self) -> bytes:
        return digest_preimage(read_whole_answer(self))

    def precision_bits(self) -> int | None:
        if self.draw is not Draw.CONTRACT:
            return None
        answer = read_answer(jobs_of(self)[0].response)
        return stated_precision_bits(answer.artifact.setup)


read_contract_job = ContractJob.read


def read_contract_request(
    request: Any, draw: Draw = Draw.CONTRACT, route: Route = Route.CHAT
) -> SentRequest:
    return _bound(read_request(request, draw, route), draw)


def _bound(request: SentRequest, draw: Draw) -> SentRequest:
    try:
        derive_chain_bound_seed(request.seed, request.inference_id or "none")
    except ValueError as error:
        raise BadRequest(f"{error}.") from None
    return ContractRequest(**vars(request)).of_choice(0, draw)


def read_whole_answer(job: Job) -> ContractAnswer:
    try:
        return read_answer(job.response)
    except NoWholeArtifact as failure:
        # Under a pin, only the request can say that there was a stream.
        request = job.request
        if request.is_streamed or (failure.looks_joined and not request.profile):
            raise CheckFailed(Reason.INCOMPLETE_STREAM, _JOINED_ADVICE) from None
        raise


def preimage_of(body: dict) -> bytes:
    """The bytes whose SHA-256 is the digest of a validation body's answer."""
    return preimage_of_all(jobs_of(read_contract_job(body)))
