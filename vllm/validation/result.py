# SPDX-License-Identifier: Apache-2.0
"""The validation result, as the endpoint and the command line return it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from pydantic import BaseModel, Field

from vllm.entrypoints.openai.validation_sampling import Verdict
from vllm.validation.verdicts import (
    BadRequest,
    Fault,
    Finding,
    Reason,
)

logger = logging.getLogger(__name__)


class ReplayReport(BaseModel):
    verdict: Verdict
    fraud_position: int
    n_honest: int
    n_inconclusive: int


class PositionScores(BaseModel):
    """Unclipped scores, one value per completion token."""

    text: list[str]
    mae: list[float]
    total_variation: list[float]
    draw_gap: list[float]
    support_error: list[float]
    tail_gap: list[float | None] = Field(description="Null outside the tail.")
    overclaim: list[float]
    uncertainty: list[float] = Field(
        description="The chance that two draws from the validator's model differ."
    )
    least_error: list[float] = Field(
        default=[],
        description="From this error in the logits, in nats, up to `most_error`, the "
        "draw gives the reported token. At most 0 if it does so with no error.",
    )
    most_error: list[float] = []
    centring_error: list[float] = Field(
        default=[],
        description="The error that has the same effect as a random number of 1/2.",
    )
    least_tail_error: list[float | None] = Field(
        default=[], description="The same for the draw inside the tail, or null."
    )
    most_tail_error: list[float | None] = []
    logprob_error: list[float | None] = Field(
        default=[],
        description="The reported error in the gap between the two likeliest listed "
        "tokens. Null if the second is too unlikely to compare.",
    )


class DistanceReport(BaseModel):
    verdict: Verdict
    mae: float
    total_variation: float
    draw_gap: float
    support_error: float
    log10_evidence: float
    policy: str
    counts: bool = Field(
        default=True,
        description="False if a difference between the two parties could have "
        "caused the evidence. Add up only evidence that counts.",
    )
    positions: PositionScores | None = Field(
        default=None, exclude_if=lambda value: value is None
    )


class ValidationResponse(BaseModel):
    object: Literal["validation"] = "validation"
    verdict: Verdict = Verdict.INCONCLUSIVE
    reason: Reason | None = None
    detail: str | None = None
    fault: Fault | None = None
    digest: str | None = None
    text_checked: bool = Field(
        default=False,
        description="Whether the delivered text was shown to follow from the "
        "tokens. That takes a tokenizer, so only a server does it.",
    )
    unchecked: list[str] = Field(
        default=[],
        description="The fields of the response that a client is given, but that "
        "nothing vouches for. Empty if Stage 1 did not pass.",
    )
    replay: ReplayReport | None = None
    distance: DistanceReport | None = None

    @contextmanager
    def concluding(self, is_pinned: bool = False) -> Iterator[None]:
        """Set the verdict from how the block ends: honest only if nothing is raised."""
        try:
            yield
        except BadRequest:
            raise
        except Finding as finding:
            self._conclude(finding.reason, finding.detail)
            self.fault = finding.fault_under_pin() if is_pinned else finding.fault
        except Exception as error:
            # The message may quote the answer, which stays out of logs.
            name = type(error).__name__
            logger.error(
                "Validation failed with %s",
                name,
                exc_info=(Exception, Exception(name), error.__traceback__),
            )
            self._conclude(Reason.VALIDATOR_ERROR, f"The validator failed: {name}.")
        else:
            self.verdict = Verdict.HONEST

    def _conclude(self, reason: Reason, detail: str) -> None:
        self.verdict, self.fault = reason.verdict, reason.fault
        self.reason, self.detail = reason, detail
