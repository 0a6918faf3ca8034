# SPDX-License-Identifier: Apache-2.0
"""One validation in progress. Each kind of evidence supplies the steps that differ."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from vllm.entrypoints.openai.validation.adapter import Rendered
from vllm.entrypoints.openai.validation.binding import Delivered, failed_bindings
from vllm.entrypoints.openai.validation.retelling import token_texts
from vllm_verify.differences import (
    Difference,
    Effect,
    FailedCheck,
    check_vocabulary,
    excuse_for,
)
from vllm_verify.result import DistanceReport, ValidationResponse
from vllm_verify.verdicts import Fault, Finding, Reason
from vllm_verify.wire.request import Case

Measured = TypeVar("Measured")
Scores = TypeVar("Scores")


@dataclass
class Inquiry(ABC, Generic[Measured, Scores]):
    case: Case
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
        """Raise a Finding if only Stage 2 could decide this answer."""

    @abstractmethod
    async def measure(
        self, rendered: Rendered, tokens: list[int], decode: bool
    ) -> Measured: ...

    @abstractmethod
    def score(self, measured: Measured) -> Scores: ...

    @abstractmethod
    def report(
        self, scores: Scores, texts: list[str] | None
    ) -> tuple[DistanceReport, Finding | None]: ...

    @property
    def is_pinned(self) -> bool:
        return self.case.request.profile is not None

    @property
    def evidence_counts(self) -> bool:
        return excuse_for(Effect.TOKENS, self.differences) is None

    def fail(self, finding: Finding) -> None:
        self.failures.append(FailedCheck.of(finding))

    def check_vocabulary(self, highest_ids: np.ndarray) -> None:
        check_vocabulary(
            highest_ids, self.rendered.engine.model_config.get_vocab_size()
        )

    def bind(self, answer: Delivered, tokens: list[int]) -> None:
        failures = list(failed_bindings(self.rendered, answer, tokens))
        for finding, _ in failures:
            if self.is_pinned and finding.reason is Reason.INCOMPLETE_STREAM:
                finding.fault = Fault.EXECUTOR  # An abort, which it reports itself.
        self.failures += failures
        self.result.text_checked = not failures

    def judge(self, tokens: list[int], scores: Scores) -> None:
        texts = token_texts(self.rendered, tokens) if self.case.per_position else None
        self.result.distance, finding = self.report(scores, texts)
        if finding:
            self.fail(finding)
