# SPDX-License-Identifier: Apache-2.0
"""A reference that runs a model which the executor may have used instead."""

from dataclasses import dataclass, replace

import numpy as np

from vllm_verify.references import Reference, Rendering
from vllm_verify.references.recorded import RecordedReference
from vllm_verify.scores.lists import Lists
from vllm_verify.verdicts import BadRequest, CheckFailed, Reason
from vllm_verify.wire.request import Job

OTHER_TOKENIZER = (
    "It has another tokenizer than the claimed model, so the two cannot score the same "
    "tokens."
)
_OTHER_MODE = "One of the two replays has raw logprobs, and the other processed ones."


@dataclass(frozen=True)
class SuspectModel:
    name: str
    reference: Reference
    model: str | None = None
    """The model in requests that it may stand in for. None is any."""

    def applies_to(self, model: str | None) -> bool:
        return None in (self.model, model) or self.model == model

    async def score(
        self, job: Job, claimed: Rendering, tokens: list[int], like: Lists
    ) -> Lists:
        """Along the claimed model's own prompt, whatever the suspect's template. It
        raises CheckFailed if they cannot be compared."""
        unnamed = replace(job, model=None, request=replace(job.request, model=None))
        try:
            own = await self.reference.render(unnamed, job.sent)
            if claimed.prompt:
                own = replace(own, prompt=claimed.prompt)
            if own.vocabulary and claimed.vocabulary:
                whole = (own.prompt or []) + tokens
                text = await claimed.vocabulary.decode(whole)
                if await own.vocabulary.decode(whole) != text:
                    raise _refusal(OTHER_TOKENIZER)
            return await own.score(tokens, np.empty((len(tokens), 0), dtype=int))
        except BadRequest as error:  # The claimed model took the same request.
            raise _refusal(str(error)) from None


@dataclass(frozen=True)
class RecordedSuspect(SuspectModel):
    """A flaw in its replay is the caller's mistake."""

    reference: Reference = RecordedReference()

    async def score(
        self, job: Job, claimed: Rendering, tokens: list[int], like: Lists
    ) -> Lists:
        recorded = replace(job, reference=job.suspects[self.name])
        try:
            own = await self.reference.render(recorded, job.sent)
            if own.prompt and claimed.prompt and own.prompt != claimed.prompt:
                raise BadRequest(f"Its prompt has other tokens. {OTHER_TOKENIZER}")
            for reading in own, *own.other_readings:
                lists = await reading.score(tokens, np.empty((len(tokens), 0), int))
                if lists.is_filtered == like.is_filtered:
                    return lists
        except BadRequest as error:
            problem = str(error).replace("`reference`", "It")
            raise BadRequest(
                f"The suspect `{self.name}` is refused. {problem}"
            ) from None
        raise _refusal(_OTHER_MODE)


def _refusal(detail: str) -> CheckFailed:
    return CheckFailed(Reason.REFERENCE_FAILED, detail)


def problem_of(failure: CheckFailed) -> str:
    """In words that fit a suspect, which has no options of its own."""
    return (
        failure.detail.replace("The reference", "Its server")
        .replace("--model", "`reference_model` in the config")
        .replace("--tokenizer", "`tokenizer` in the config")
    )
