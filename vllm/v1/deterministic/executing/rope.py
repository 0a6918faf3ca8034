# SPDX-License-Identifier: Apache-2.0
"""The one way in which --max-model-len changes a model's logits."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def long_rope_factors(model: "ModelConfig") -> str | None:
    """For `setup`: "short" or "long", or None for a model without LongRoPE.

    vLLM takes the long factors at every position of every request, once
    --max-model-len exceeds the length that the model was first trained on.
    """
    from vllm.transformers_utils.config import iter_rope_parameters

    factors = [
        "long"
        if model.max_model_len > rope["original_max_position_embeddings"]
        else "short"
        for rope in iter_rope_parameters(model.hf_text_config)
        if rope.get("rope_type") == "longrope"
    ]
    return ",".join(factors) or None
