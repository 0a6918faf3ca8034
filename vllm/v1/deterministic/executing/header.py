# SPDX-License-Identifier: Apache-2.0
"""The part of an artifact that is known before the first token."""

import hashlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from vllm.v1.deterministic.executing.precision import precision_of
from vllm.v1.deterministic.params import draw_rule_of
from vllm.v1.sample.deterministic_utils import SEED_DOMAIN, choose_contract
from vllm.validation.wire.commitment import short_hash
from vllm.version import __version__

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.sampling_params import SamplingParams

_GRAMMAR_SOURCES = (
    *("json", "regex", "choice", "grammar", "json_object", "structural_tag"),
    *("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern"),
)

_PENALTIES_OFF = {
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


def artifact_header(
    params: "SamplingParams", prompt_token_ids: list[int], config: "VllmConfig"
) -> dict[str, Any]:
    rule = draw_rule_of(params)
    penalties = {
        name: repr(float(value))
        for name, off in _PENALTIES_OFF.items()
        if (value := getattr(params, name)) != off
    }
    return {
        "contract_version": choose_contract(rule).version,
        "seed_domain": SEED_DOMAIN,
        "inference_id": params.inference_id,
        "seed": str(params.seed or 0),
        "model": config.model_config.served_model_name,
        "prompt_sha256": hash_token_ids(prompt_token_ids),
        "sampling": {
            "temperature": rule.temperature,
            "top_k": rule.top_k,
            "top_p": rule.top_p,
            "min_p": rule.min_p,
            **penalties,
        },
        "setup": _setup(params, config),
    }


def _setup(params: "SamplingParams", config: "VllmConfig") -> dict[str, str]:
    """Server settings that shape this answer. A validator with others must not
    mistake the difference for fraud."""
    precision = precision_of(config)
    setup = {
        "max_tokens": str(params.max_tokens),
        "stop_token_ids": _join(sorted(params.all_stop_token_ids)),
        "precision": precision.description,
        "precision_bits": str(precision.bits),
    }
    grammars = config.structured_outputs_config
    if not params.skip_special_tokens:
        setup["skip_special_tokens"] = "false"
    if grammars.reasoning_parser:
        setup["reasoning_parser"] = grammars.reasoning_parser
    if params.structured_outputs is not None:
        options = (
            "disable_any_whitespace",
            "disable_additional_properties",
            "enable_in_reasoning",
        )
        enabled = [name for name in options if getattr(grammars, name)]
        if grammars.reasoning_parser:
            # Releases differ in where reasoning ends, and so where a grammar starts.
            enabled.append(f"vllm-{__version__.partition('+')[0]}")
        setup["grammar"] = _join([params.structured_outputs._backend, *enabled])
        source = [getattr(params.structured_outputs, name) for name in _GRAMMAR_SOURCES]
        # A schema's grammar takes its properties in the order of their keys.
        setup["grammar_source"] = short_hash(source, sort_keys=False)
    if params.thinking_token_budget is not None and config.reasoning_config:
        end_ids = config.reasoning_config.reasoning_end_token_ids
        setup["reasoning_end_token_ids"] = _join(end_ids or ())
    if masked := config.model_config.masked_token_ids:
        setup["masked_token_ids_sha256"] = hash_token_ids(sorted(masked))
    if rope := long_rope_factors(config.model_config):
        setup["long_rope"] = rope
    return setup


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


def hash_token_ids(token_ids: list[int]) -> str:
    return hashlib.sha256(np.array(token_ids, dtype=">u4").tobytes()).hexdigest()


def _join(values: Iterable[object]) -> str:
    return ",".join(map(str, values))
