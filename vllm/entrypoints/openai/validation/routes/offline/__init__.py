# SPDX-License-Identifier: Apache-2.0
"""`LLM.validate`. Every `import vllm.LLM` loads this, so the work is loaded late."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.inputs import PromptType
    from vllm.lora.request import LoRARequest
    from vllm.outputs import RequestOutput
    from vllm.sampling_params import SamplingParams
    from vllm_verify.policies.policy import Policy
    from vllm_verify.result import ValidationResponse


class ValidationOfflineMixin:
    def validate(
        self,
        prompts: "PromptType | Sequence[PromptType]",
        sampling_params: "SamplingParams | Sequence[SamplingParams]",
        outputs: "Sequence[RequestOutput]",
        *,
        draw: str = "contract",
        lora_request: "LoRARequest | None" = None,
        per_position: bool = False,
        policy: "str | Policy | None" = None,
        model: str | None = None,
    ) -> "list[ValidationResponse]":
        """Check what another `LLM.generate` gave for these arguments, in one batch.

        `model` is the executor's name for this model, if it has another.
        """
        from vllm.entrypoints.openai.validation.routes.offline.batch import (
            validate_batch,
        )

        options = {"draw": draw, "per_position": per_position, "policy": policy}
        options["model"] = model
        return validate_batch(
            self, prompts, sampling_params, outputs, lora_request, options
        )
