# SPDX-License-Identifier: Apache-2.0
"""One validation in progress. Each kind of evidence supplies the steps that differ."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from vllm.entrypoints.openai.validation.adapter import Rendered
from vllm.entrypoints.openai.validation.delivery import Delivered, check_delivery
from vllm.entrypoints.openai.validation.detokenizing import token_texts
from vllm_verify.differences import (
    Difference,
    Effect,
    FailedCheck,
    check_vocabulary,
    excuse_for,
)
from vllm_verify.result import DistanceReport, ValidationResponse
from vllm_verify.verdicts import CheckFailed, Fault, Reason
from vllm_verify.wire.request import Job

Measured = TypeVar("Measured")
Scores = TypeVar("Scores")


@dataclass
class Validation(ABC, Generic[Measured, Scores]):
    job: Job
    rendered: Rendered
    differences: list[Difference]
    result: ValidationResponse
    failures: list[FailedCheck] = field(default_factory=list, init=False)

    @abstractmethod
    def read_tokens(self) -> list[int]:
        """They have passed `check_vocabulary`."""

    @abstractmethod
    def check_delivery(self, tokens: list[int]) -> None:
        """`bind`, as far as the answer allows."""

    @abstractmethod
    def end_without_distance(self) -> None:
        """Raise a CheckFailed if only Stage 2 could decide this answer."""

    @abstractmethod
    async def measure(
        self, rendered: Rendered, tokens: list[int], decode: bool
    ) -> Measured: ...

    @abstractmethod
    def score(self, measured: Measured) -> Scores: ...

    @abstractmethod
    def report(
        self, scores: Scores, texts: list[str] | None
    ) -> tuple[DistanceReport, CheckFailed | None]: ...

    @property
    def is_pinned(self) -> bool:
        return self.job.request.profile is not None

    @property
    def evidence_counts(self) -> bool:
        return excuse_for(Effect.TOKENS, self.differences) is None

    def fail(self, failure: CheckFailed) -> None:
        self.failures.append(FailedCheck.of(failure))

    def check_vocabulary(self, highest_ids: np.ndarray) -> None:
        check_vocabulary(
            highest_ids, self.rendered.engine.model_config.get_vocab_size()
        )

    def bind(self, answer: Delivered, tokens: list[int]) -> None:
        failures = list(check_delivery(self.rendered, answer, tokens))
        for failure, _ in failures:
            if self.is_pinned and failure.reason is Reason.INCOMPLETE_STREAM:
                failure.fault = Fault.EXECUTOR  # An abort, which it reports itself.
        self.failures += failures
        self.result.text_checked = not failures

    def judge(self, tokens: list[int], scores: Scores) -> None:
        texts = token_texts(self.rendered, tokens) if self.job.per_position else None
        self.result.distance, failure = self.report(scores, texts)
        if failure:
            self.fail(failure)
