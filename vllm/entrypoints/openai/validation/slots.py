# SPDX-License-Identifier: Apache-2.0
"""The room that this server has for validations."""

import vllm.envs as envs
from vllm.entrypoints.openai.validation.metrics import validation_metrics
from vllm_verify.admission import Slots


class ValidationSlots(Slots):
    def __init__(self) -> None:
        super().__init__(
            envs.VLLM_VALIDATION_CONCURRENCY,
            lambda: validation_metrics().dropped.labels("busy").inc(),
        )
